_target_: distill.drafters.block.DflashRecipe
depth: 7              # tokens that a block predicts in training
layers: 5
taps: null            # target layers whose input is read; null for five, evenly spread
mask_token_id: null   # null takes a special token that the data never uses
min_mask_norm: 0.1    # the least length of its embedding, relative to the mean
vocab_size: null      # tokens that the draft can propose; only null, for all, loads in every engine
init: null            # a saved draft to start from; its taps and sizes are kept
new_vocabulary: null  # with init: true chooses anew, as a given vocab_size does; null only if the saved one covers badly
shared_tables: null   # with init: tables to take from the target though the draft has its own, such as [lm_head]
init_layer: null      # the first of the target layers to start from; null for random weights
window: null          # tokens that the draft attends to; 0 for all; null for the longest document, if serve.engine serves it
lora_rank: 0          # 0 trains in full
