# @package _global_
# A draft of SmolLM2-135M for any topic, from no data. It takes under an hour on two CPU cores with bf16.
defaults:
  - override /target: smollm2_135m
  - override /data: self

data:
  limit: 6144
replies:
  max_new_tokens: 160
train:
  epochs: 2
select:
  limit: 8
  evaluations: 2
  finalists: 1
eval:
  limit: 24
  max_new_tokens: 128
  depths: [7]
