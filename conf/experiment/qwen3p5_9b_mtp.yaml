# @package _global_
# Fine-tunes the head that Qwen3.5-9B ships with, with thinking off. It gains most on your own traffic, so set data.path.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
  - /large_target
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
train:
  epochs: 2
eval:
  depths: [2, 3, 5]
