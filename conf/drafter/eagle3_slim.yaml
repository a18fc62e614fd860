# @package _global_
# Like eagle3_late, for a target of width 2,048 on a CPU: a layer with a quarter of the weights, and cheaper Muon steps.
defaults:
  - eagle3@drafter
drafter:
  vocab_size: 3072
  depth: 2
  deep_share: 0.4
  late_taps: true
  heads: 8
  mlp_size: 1536
train:
  lr: 0.003
  momentum: 0.8
  state_weight: 2.5
  muon_block: 256
