# @package _global_
# A first draft for Llama-3.1-8B-Instruct. It is not tuned, and has not been run here.
defaults:
  - override /target: llama31_8b
  - override /data: perfectblend

sampling:
  temperature: 0.6
  top_p: 0.9
data:
  limit: 500000
drafter:
  depth: 7
replies:
  max_new_tokens: 2048
train:
  epochs: 3
  batch_size: 256
  max_anchors: 512
  micro_batch_tokens: 8192
  micro_batch_anchors: 2048
  chunk: 2048
  lr: 0.0006
select:
  limit: 128
  evaluations: 10
  timed_limit: 32
eval:
  limit: 256
  max_new_tokens: 1024
