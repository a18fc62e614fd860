# @package _global_
# A demonstration for two CPU cores: a small target, a narrow domain, and no login, data download or GPU.
defaults:
  - override /target: smollm2_135m
  - override /data: python_tasks

data:
  limit: 700
replies:
  per_prompt: 1
train:
  epochs: 3.5
select:
  limit: 6
  evaluations: 1
  finalists: 1
  timed_limit: 4
eval:
  limit: 12
  max_new_tokens: 96
  depths: [7]
