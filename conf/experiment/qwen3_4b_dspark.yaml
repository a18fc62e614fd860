# @package _global_
# It has not been run.
# Follows the DSpark paper, whose accept length of 4.73 is a mean over nine test sets. It takes 500 prompts each of
# gsm8k, math500, livecodebench, alpaca and arena-hard-v2, 256 of mbpp, and all of humaneval, mt-bench and aime25. To
# compare, cut the files in eval_datasets/ of github.com/deepseek-ai/DeepSpec to their first turns, list them in
# eval.path, and average the report's slices by source. This experiment departs from the paper in these ways:
# - The learning rate falls linearly, and AdamW's second beta is 0.95.
# - Replies are sampled at temperature 1, not at 0.7 with top-p and top-k.
# - A document's 4,096 tokens are split evenly between prompt and reply.
# - The mask token is any unused one; drafter.mask_token_id=151669 gives the paper's.
defaults:
  - /large_target
  - override /target: qwen3_4b
  - override /data: perfectblend
  - override /drafter: dspark_lean
  - override /objective: dspark

seed: 42
sampling:
  temperature: 1
data:
  template_args:
    enable_thinking: false
replies:
  max_new_tokens: 2048
train:
  optimizer: adamw
  epochs: 10
  batch_size: 512
  max_anchors: 512
  lr: 0.0006
  warmup: 0.04
  decay: 0.96
  depth_decay: 0.7788   # exp(-1/4)
select:
  evaluations: 20
eval:
  limit: 3030
  max_new_tokens: 2048
  depths: [7]
  lookup: false
