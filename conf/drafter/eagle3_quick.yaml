# @package _global_
# eagle3_small for runs of minutes to an hour: cheap shallow steps first, a longer deep phase, a higher rate with
# less momentum, and a loss on the state.
defaults:
  - eagle3@drafter
drafter:
  vocab_size: 4096
  depth: 2
  deep_share: 0.4
train:
  lr: 0.006
  momentum: 0.8
  state_weight: 2.5
