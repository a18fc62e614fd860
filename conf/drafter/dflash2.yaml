defaults:
  - dflash
_target_: distill.drafters.block.Dflash2Recipe
conv_kernel_size: 2   # slots that a convolution reads, its own included
conv_group_size: 16   # channels that share a predicted offset to the kernel
selector_rank: 256
selector_top_k: 16    # tokens that each slot can propose
