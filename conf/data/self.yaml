# The target writes its own prompts.
path: "self:"
limit: 2048
