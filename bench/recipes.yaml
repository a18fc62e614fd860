# The variants of docs/results.md. Each sweep is one Hydra multirun; a table's first variant is its reference.
common: +experiment=screen run.name=screen wandb.mode=disabled
prompts: {selection: 48, test: 100}
depth: 7
sections:
  - title: The defaults and their alternatives, greedy
    base: train.minutes=1 train.lr=0.006
    sweeps:
      - ""
      - drafter.copy_heads=false
      - drafter.deep_share=0
      - objective=dpace
      - train.on_policy=0.5
  - title: Block drafters, greedy
    base: train.minutes=1 train.lr=0.006 train.max_anchors=48
    sweeps:
      - drafter=dflash_small,dflash2_small
      - drafter=dflash2_small objective=dpace
  - title: Levers, greedy
    base: &plain runtime.training_precision=fp32 drafter.copy_heads=false drafter.deep_share=0
    sweeps:
      - ""
      - drafter.taps=[15,22,29],[27,28,29]
      - drafter.init_layer=29
      - drafter.depth=1,5
      - drafter.vocab_size=2048
      - train.optimizer=adamw
      - train.lr=0.008
      - data.limit=128
  - title: Objectives at temperature 1
    base: runtime.training_precision=fp32 drafter.copy_heads=false drafter.deep_share=0 sampling.temperature=1
    sweeps: &objectives
      - objective=kl,lk,accept,tv,ce,jsd,reverse_kl
  - title: Objectives, greedy
    base: *plain
    sweeps: *objectives
  - title: Families, greedy
    base: runtime.training_precision=fp32
    sweeps: &families
      - drafter=eagle3_small drafter.copy_heads=false drafter.deep_share=0
      - drafter=dflash_small train.max_anchors=48
      - drafter=dspark_small drafter.markov_rank=64 train.max_anchors=48
      - drafter=lm drafter.layers=2 drafter.vocab_size=4096 train.lr=0.002
  - title: Families at temperature 1
    base: runtime.training_precision=fp32 sampling.temperature=1
    sweeps: *families
  - title: The closest call, trained longer
    base: >-
      runtime.training_precision=fp32 drafter.copy_heads=false drafter.deep_share=0
      sampling.temperature=1 train.minutes=3 train.lr=0.008
    sweeps:
      - objective=kl,accept
  - title: The same with a second seed
    base: >-
      runtime.training_precision=fp32 drafter.copy_heads=false drafter.deep_share=0
      sampling.temperature=1 train.minutes=3 train.lr=0.008 seed=1
    sweeps:
      - objective=kl,accept
