# A small language model with the target's tokenizer, or a few of the target's own layers.
defaults:
  - /dataclass/LmRecipe@_here_
_target_: distill.drafters.lm.LmRecipe
