# The arms of docs/recipes.md. Each sweep is one Hydra multirun; a table's first arm is its reference.
common: +experiment=screen run.name=screen wandb.mode=disabled
prompts: {selection: 48, test: 100}
depth: 7
sections:
  - title: Levers
    sweeps:
      - ""
      - drafter.taps=[15,22,29],[27,28,29]
      - drafter.init_layer=29
      - drafter.depth=1,5
      - drafter.vocab_size=2048
      - train.optimizer=adamw
      - train.lr=0.008
