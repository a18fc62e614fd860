# @package _global_
# SmolLM2-135M on GSM8K, sized for an hour on two CPU cores with bf16. docs/results.md gives the reasons.
defaults:
  - override /target: smollm2_135m
  - override /data: gsm8k

data:
  limit: 6720
train:
  epochs: 4
select:
  limit: 8
  evaluations: 2
  finalists: 1
eval:
  limit: 48
  max_new_tokens: 128
  depths: [7]
