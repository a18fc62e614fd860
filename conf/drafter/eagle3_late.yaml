# Like eagle3_quick, with taps near the target's output, and a vocabulary for thousands of replies.
defaults:
  - eagle3
vocab_size: 6144
depth: 2
deep_share: 0.4
late_taps: true
