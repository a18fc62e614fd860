# DSpark's published loss: 0.1 cross-entropy and 0.9 L1 distance, which is twice the total variation.
defaults:
  - mix
weights:
  kl: 0
  ce: 0.1
  tv: 1.8
