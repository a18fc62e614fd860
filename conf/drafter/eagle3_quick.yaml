# @package _global_
# eagle3_small for runs of minutes to an hour: cheap shallow steps first, a longer deep phase, and a higher rate.
defaults:
  - eagle3_small@drafter
drafter:
  depth: 2
  deep_share: 0.4
train:
  lr: 0.006
