# @package _global_
# eagle3_late with a vocabulary for any topic.
defaults:
  - eagle3_late
drafter:
  vocab_size: 8192
