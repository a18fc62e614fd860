# DSpine: a causal DFlash in which each slot gets a message from the one before it. Only vLLM serves it.
defaults:
  - /dataclass/DspineRecipe@_here_
_target_: distill.drafters.block.dspine.DspineRecipe
