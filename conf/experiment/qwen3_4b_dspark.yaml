# @package _global_
# DSpark's published recipe and test setting, where its mean accept length is 4.73. It has not been run.
# docs/cluster.md lists where it departs from the paper, and the test prompts to bring.
defaults:
  - /large_target
  - override /target: qwen3_4b
  - override /data: perfectblend
  - override /drafter: dspark_lean
  - override /objective: dspark

seed: 42
sampling:
  temperature: 1
data:
  template_args:
    enable_thinking: false
replies:
  max_new_tokens: 2048
train:
  optimizer: adamw
  epochs: 10
  batch_size: 512
  max_anchors: 512
  lr: 0.0006
  warmup: 0.04
  decay: 0.96
  depth_decay: 0.7788   # exp(-1/4)
select:
  evaluations: 20
eval:
  limit: 3030
  max_new_tokens: 2048
  depths: [7]
  lookup: false
