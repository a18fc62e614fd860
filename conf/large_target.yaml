# @package _global_
# What the experiments for targets of billions of weights share. Each of them changes what it needs.
replies:
  max_new_tokens: 2048
train:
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
