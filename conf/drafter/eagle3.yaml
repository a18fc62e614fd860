# EAGLE-3: one layer that reads three of the target's hidden states, and feeds its own back.
defaults:
  - /dataclass/Eagle3Recipe@_here_
_target_: distill.drafters.eagle3.Eagle3Recipe
