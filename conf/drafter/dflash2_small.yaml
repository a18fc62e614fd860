# For a small target and a narrow domain. Of the engines, only llama.cpp serves this reduced vocabulary.
defaults:
  - dflash2
layers: 1
vocab_size: 4096
