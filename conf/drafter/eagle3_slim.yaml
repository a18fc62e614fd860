# @package _global_
# eagle3_late for a target of width 2,048 on a CPU: a layer with a quarter of the weights, and cheaper Muon steps.
defaults:
  - eagle3_late
drafter:
  vocab_size: 3072
  heads: 8
  mlp_size: 1536
train:
  lr: 0.003
  muon_block: 256
