# @package _global_
# An EAGLE-3 for gpt-oss-20b, learnt from its MXFP4 weights and its reasoning at medium effort.
# It is not tuned, and has run on a tiny model only, not at full size.
defaults:
  - /large_target
  - override /target: gpt_oss_20b
  - override /data: perfectblend

sampling:
  temperature: 1
data:
  limit: 300000
  template_args:
    reasoning_effort: medium
