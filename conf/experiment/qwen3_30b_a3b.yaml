# @package _global_
# The task of qwen3_8b, for the mixture of experts Qwen3-30B-A3B. It fits a GPU of 80 GB, and has not been run.
defaults:
  - qwen3_8b
  - override /target: qwen3_30b_a3b
