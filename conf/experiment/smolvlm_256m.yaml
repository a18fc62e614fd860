# @package _global_
# A vision-language target on two CPU cores. It describes pictures that a script draws, so no data is downloaded.
defaults:
  - override /target: smolvlm_256m
  - override /data: drawings

data:
  image_args:
    do_image_splitting: false   # 64 tokens and one pass of the vision model for a picture
train:
  epochs: 4
select:
  limit: 4
  evaluations: 1
  finalists: 1
eval:
  limit: 16
  max_new_tokens: 160
  depths: [7]
