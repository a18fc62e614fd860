# D-PACE: cross-entropy, weighted by each position's share in the expected accept length.
defaults:
  - /dataclass/Dpace@_here_
_target_: distill.objectives.acceptance.Dpace
