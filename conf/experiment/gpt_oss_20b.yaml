# @package _global_
# An EAGLE-3 for gpt-oss-20b, learnt from its MXFP4 weights and its reasoning at medium effort.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
  - override /target: gpt_oss_20b
  - override /data: perfectblend
  - override /drafter: eagle3_lean

sampling:
  temperature: 1
data:
  limit: 300000
  template_args:
    reasoning_effort: medium
drafter:
  depth: 5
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
