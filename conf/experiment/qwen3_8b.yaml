# @package _global_
# A first draft for Qwen3-8B with thinking off. It is not tuned, and has not been run.
defaults:
  - /large_target
  - override /target: qwen3_8b
  - override /data: perfectblend

sampling:
  temperature: 0.7
  top_p: 0.8
  top_k: 20
data:
  limit: 500000
  template_args:
    enable_thinking: false
