# The smallest SmolLM2 as the draft of a larger one.
defaults:
  - lm
model: HuggingFaceTB/SmolLM2-135M-Instruct
