# @package _global_
# Like eagle3_quick, with taps nearer to the target's output, and a vocabulary for thousands of replies.
defaults:
  - eagle3@drafter
drafter:
  vocab_size: 6144
  depth: 2
  deep_share: 0.4
  late_taps: true
train:
  lr: 0.006
  momentum: 0.8
  state_weight: 2.5
