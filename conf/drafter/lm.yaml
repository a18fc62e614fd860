_target_: distill.drafters.lm.LmRecipe
model: null              # a small model with the target's tokenizer; null starts from the target's own layers
layers: null             # keep this many, evenly spread; null keeps all of `model`, or four of the target's
vocab_size: null         # tokens that the draft can propose; null for all
lora_rank: 0             # 0 trains in full
train_embeddings: false  # also train the embedding and the head
depth: 1                 # steps that the loss looks ahead
init: null               # a saved draft to start from; its layers are kept
new_vocabulary: null     # with init: true chooses anew, as a given vocab_size does; null only if the saved one covers badly
