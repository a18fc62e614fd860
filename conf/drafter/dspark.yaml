# DSpark: DFlash with a Markov head and a confidence head.
defaults:
  - /dataclass/DsparkRecipe@_here_
_target_: distill.drafters.block.DsparkRecipe
