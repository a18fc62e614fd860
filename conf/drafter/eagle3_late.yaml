# @package _global_
# eagle3_quick with taps nearer to the target's output, and a vocabulary for thousands of replies.
defaults:
  - eagle3_quick
drafter:
  late_taps: true
  vocab_size: 6144
