# The LK hybrid: forward KL where acceptance is low, and total variation as it rises.
defaults:
  - /dataclass/Lk@_here_
_target_: distill.objectives.acceptance.Lk
