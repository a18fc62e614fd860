# @package _global_
# eagle3_quick with taps nearer to the target's output.
defaults:
  - eagle3_quick
drafter:
  late_taps: true
