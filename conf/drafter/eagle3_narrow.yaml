# Like eagle3_quick, for replies that use few words.
defaults:
  - eagle3
vocab_size: 2048
depth: 2
deep_share: 0.4
