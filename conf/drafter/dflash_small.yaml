# For a small target and a narrow domain. Not every engine serves a reduced vocabulary.
defaults:
  - dflash
layers: 1
vocab_size: 4096
