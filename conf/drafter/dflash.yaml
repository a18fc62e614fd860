_target_: distill.drafters.block.DflashRecipe
depth: 7              # tokens that a block predicts in training
layers: 5
taps: null            # target layers whose input is read; null for five, evenly spread
mask_token_id: null   # null takes a special token that the data never uses
vocab_size: null      # tokens that the draft can propose; only null, for all, loads in every engine
init: null            # a saved draft to start from; its taps, vocabulary and sizes are kept
init_layer: null      # the first of the target layers to start from; null for random weights
window: null          # tokens that the draft attends to; 0 for all; null for the longest document, if serve.engine serves it
lora_rank: 0          # 0 trains in full
