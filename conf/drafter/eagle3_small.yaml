# For a small target and a narrow domain, where a head of 32,000 tokens would be most of the draft's cost.
defaults:
  - eagle3
vocab_size: 4096
