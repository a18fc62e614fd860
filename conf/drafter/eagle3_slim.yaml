# Like eagle3_late, for a target of width 2,048 on a CPU: a layer with a quarter of the weights.
defaults:
  - eagle3
vocab_size: 3072
depth: 2
deep_share: 0.4
late_taps: true
heads: 8
mlp_size: 1536
