# The expected number of tokens that are not accepted. It takes over from forward KL.
defaults:
  - /dataclass/Accept@_here_
_target_: distill.objectives.acceptance.Accept
