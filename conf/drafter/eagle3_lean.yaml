# With no copy heads, for a target with few key-value heads: they would give the draft one for each query head.
defaults:
  - eagle3
copy_heads: false
