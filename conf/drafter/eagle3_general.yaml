# @package _global_
# Like eagle3_late, with a vocabulary for any topic.
defaults:
  - eagle3@drafter
drafter:
  vocab_size: 8192
  depth: 2
  deep_share: 0.4
  late_taps: true
train:
  lr: 0.006
  momentum: 0.8
  state_weight: 2.5
