# @package _global_
# The task of llama31_8b, for Llama-3.3-70B-Instruct. It has not been run.
# The target does not fit a GPU of 80 GB, so the job starts vLLM for it: on a node of 8, start 4 ranks.
defaults:
  - llama31_8b
  - override /target: llama33_70b
