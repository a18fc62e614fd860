# DFlash2: DFlash with a convolution over the block, and a selector among each slot's candidates.
defaults:
  - /dataclass/Dflash2Recipe@_here_
_target_: distill.drafters.block.Dflash2Recipe
