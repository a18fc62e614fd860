# @package _global_
# A block drafter for Qwen3.5-9B with thinking off. The report holds it against the model's own head.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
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
replies:
  max_new_tokens: 2048
train:
  epochs: 4
  batch_size: 256
  max_anchors: 512
  micro_batch_tokens: 8192
  micro_batch_anchors: 2048
  chunk: 1024
  lr: 0.0006
select:
  limit: 128
  evaluations: 10
  timed_limit: 32
eval:
  limit: 256
  max_new_tokens: 1024
