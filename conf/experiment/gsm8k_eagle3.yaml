# @package _global_
# EAGLE-3 for SmolLM2-135M from 1,024 replies, measured at depth 7. Its shape is fixed, for the benchmarks.
defaults:
  - override /target: smollm2_135m
  - override /data: gsm8k
  - override /drafter: eagle3_small

data:
  limit: 1024
replies:
  per_prompt: 1
train:
  epochs: 4
select:
  limit: 12
  evaluations: 2
  finalists: 1
eval:
  limit: 48
  max_new_tokens: 128
  depths: [7]
