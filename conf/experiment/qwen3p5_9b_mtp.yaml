# @package _global_
# Fine-tunes the head that Qwen3.5-9B ships with, with thinking off. It gains most on your own traffic, so set data.path.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
  - override /target: qwen3p5_9b
  - override /data: perfectblend
  - override /drafter: mtp

sampling:
  temperature: 0.7
  top_p: 0.8
  top_k: 20
data:
  limit: 50000
  template_args:
    enable_thinking: false
replies:
  max_new_tokens: 2048
train:
  epochs: 2
  batch_size: 64
  max_anchors: 512
  micro_batch_tokens: 8192
  micro_batch_anchors: 2048
  chunk: 1024
  lr: 0.0001
select:
  limit: 128
  evaluations: 10
  timed_limit: 32
eval:
  limit: 256
  max_new_tokens: 1024
  depths: [2, 3, 5]
