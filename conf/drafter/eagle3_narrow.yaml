# @package _global_
# eagle3_quick for replies that use few words.
defaults:
  - eagle3_quick
drafter:
  vocab_size: 2048
