# @package _global_
# SmolLM2-135M on GSM8K, in under an hour. docs/results.md gives what two CPU cores reach.
defaults:
  - override /target: smollm2_135m
  - override /data: gsm8k

data:
  limit: 6720
run:
  minutes: 58
select:
  limit: 8
  evaluations: 2
  finalists: 1
eval:
  limit: 48
  max_new_tokens: 128
  depths: [7]
