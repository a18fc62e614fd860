defaults:
  - dflash
_target_: distill.drafters.block.DsparkRecipe
markov_rank: 256
confidence: true      # train the head that eval.min_confidence uses
