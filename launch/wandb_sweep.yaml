# `wandb sweep launch/wandb_sweep.yaml`, then one `wandb agent` per GPU. Put your experiment in the command.
# It maximises the speedup on the selection prompts. To test the winner, repeat its command without run.test=false.
method: bayes
metric:
  name: select/score
  goal: maximize
parameters:
  train.lr:
    distribution: log_uniform_values
    min: 0.0003
    max: 0.01
  train.depth_decay:
    values: [0.6, 0.8, 1.0]
  drafter.depth:
    values: [3, 5, 7]
run_cap: 24
command:
  - ${env}
  - draftsmith
  - distill
  - +experiment=quickstart
  - eval.depths=[3,5,7]
  - run.test=false
  - ${args_no_hyphens}
