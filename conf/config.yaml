# The root config of every command. Keys and defaults are in schema.py.
defaults:
  - schema
  - _self_
  - target: null
  - data: null
  - drafter: eagle3
  - objective: auto
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

# Jobs write to run.dir, whose name comes from the settings, so Hydra gets no folders of its own.
hydra:
  output_subdir: null
  run:
    dir: .
  sweep:
    dir: runs/multirun
    subdir: .
