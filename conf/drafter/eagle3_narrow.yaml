# @package _global_
# Like eagle3_quick, for replies that use few words.
defaults:
  - eagle3@drafter
drafter:
  vocab_size: 2048
  depth: 2
  deep_share: 0.4
train:
  lr: 0.006
  momentum: 0.8
  state_weight: 2.5
