# @package _global_
# The task of qwen3_8b, for Qwen3-4B.
defaults:
  - qwen3_8b
  - override /target: qwen3_4b
