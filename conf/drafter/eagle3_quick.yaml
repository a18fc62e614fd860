# eagle3_small for runs of minutes to an hour: cheap shallow steps first, then a longer deep phase.
defaults:
  - eagle3
vocab_size: 4096
depth: 2
deep_share: 0.4
