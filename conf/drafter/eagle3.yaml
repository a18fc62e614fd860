_target_: distill.drafters.eagle3.Eagle3Recipe
depth: 3            # steps unrolled when training begins
final_depth: null   # and when it ends; null for the largest of eval.depths
deep_share: 0.3     # the share of steps at final_depth
vocab_size: 32000   # tokens that the draft can propose; null for all
taps: null          # three target layers whose input is read; null for 2, L/2 and L-3
late_taps: false    # with taps at null, take 2, 3L/4 and L-1 instead
heads: null         # attention heads, each of the target's size; null for as many as the target has
splittable_heads: true  # with heads at null, take a number that splits among devices as the target's does
mlp_size: null      # the MLP's inner width; null for the target's
train_head: false   # the head starts as the target's own rows
init: null          # a saved draft to start from; its taps are kept
new_vocabulary: null  # with init: true chooses anew, as a given vocab_size does; null only if the saved one covers badly
shared_tables: null   # with init: tables to take from the target though the draft has its own, such as [embed_tokens]
init_layer: null    # a target layer to start from; null for random weights
copy_heads: true    # start with attention heads that read the newest token and copy from the context
window: null        # tokens that the draft attends to; 0 for all; null for the longest document, if serve.engine serves it
lora_rank: 0        # 0 trains in full
