# Like eagle3_late, with a vocabulary for any topic.
defaults:
  - eagle3
vocab_size: 8192
depth: 2
deep_share: 0.4
late_taps: true
