# As published: with no written heads, and so never more key-value heads than the target has.
defaults:
  - dspark
copy_heads: false
