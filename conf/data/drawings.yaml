# Pictures of coloured shapes that a script draws, each with a model-written request to describe it.
path: "drawings:"
limit: 300
