# @package _global_
# SmolLM2-1.7B on GSM8K with a one-layer head, which costs far less of a round than the sibling of gsm8k_1p7b.
defaults:
  - override /target: smollm2_1p7b
  - override /data: gsm8k

data:
  limit: 1280
train:
  epochs: 4
select:
  limit: 6
  evaluations: 1
  finalists: 1
  timed_limit: 4
eval:
  limit: 12
  max_new_tokens: 128
  depths: [7]
  lookup: false
  sibling: HuggingFaceTB/SmolLM2-135M-Instruct
