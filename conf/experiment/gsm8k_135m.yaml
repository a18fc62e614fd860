# @package _global_
# The best recipe for SmolLM2-135M on GSM8K that fits an hour on two CPU cores. docs/recipes.md says why.
defaults:
  - override /target: smollm2_135m
  - override /data: gsm8k
  - override /drafter: eagle3_small

data:
  limit: 3072
train:
  epochs: 3.5
  batch_size: 16
  lr: 0.006
  weight_decay: 0.1
  decay: 0.7
  greedy_temperature: 0.5
select:
  limit: 8
  evaluations: 3
  finalists: 1
eval:
  limit: 100
  max_new_tokens: 128
  depths: [7]
  lookup: false   # It would take the run past the hour.
