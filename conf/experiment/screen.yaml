# @package _global_
# One short variant of a comparison. bench.recipes sweeps it, and scores its draft on many more prompts than these.
defaults:
  - override /target: smollm2_135m
  - override /data: gsm8k
  - override /drafter: eagle3_small
  - override /objective: kl

data:
  limit: 768
replies:
  max_new_tokens: 128
  per_prompt: 1
  seed: 0
features:
  taps: [2, 8, 15, 22, 27, 28, 29]
train:
  minutes: 1.5
select:
  limit: 1
  evaluations: 1
  finalists: 1
eval:
  limit: 1
  max_new_tokens: 24
  depths: [7]
