# @package _global_
# SmolLM2-1.7B with a draft distilled from SmolLM2-135M, within an hour on two CPU cores.
defaults:
  - override /target: smollm2_1p7b
  - override /data: gsm8k
  - override /drafter: lm_smollm2

data:
  limit: 216
train:
  optimizer: adamw
  epochs: 2
  batch_size: 4
  warmup: 0.05
  decay: 0.8
select:
  limit: 4
  evaluations: 2
  finalists: 1
  timed_limit: 3
eval:
  limit: 12
  max_new_tokens: 128
  depths: [7, 11]
  min_confidence: 0.35
