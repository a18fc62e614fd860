# @package _global_
# A block drafter for Qwen3.5-9B with thinking off. The report holds it against the model's own head.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
  - /large_target
  - override /target: qwen3p5_9b
  - override /data: perfectblend
  - override /drafter: dflash

sampling:
  temperature: 0.7
  top_p: 0.8
  top_k: 20
data:
  limit: 500000
  template_args:
    enable_thinking: false
train:
  epochs: 4
