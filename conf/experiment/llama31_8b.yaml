# @package _global_
# A first draft for Llama-3.1-8B-Instruct. It is not tuned, and has not been run.
defaults:
  - /large_target
  - override /target: llama31_8b
  - override /data: perfectblend

sampling:
  temperature: 0.6
  top_p: 0.9
data:
  limit: 500000
