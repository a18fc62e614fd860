# DFlash: predicts a whole block of tokens in one pass.
defaults:
  - /dataclass/DflashRecipe@_here_
_target_: distill.drafters.block.DflashRecipe
