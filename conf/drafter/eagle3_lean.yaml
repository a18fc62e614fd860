# With no copy heads, and so never more key-value heads than the target has.
defaults:
  - eagle3
copy_heads: false
