# @package _global_
# Pictures of coloured shapes that a script draws, each with a model-written request to describe it.
data:
  path: "drawings:"
  limit: 300
eval:
  path: "drawings:"
