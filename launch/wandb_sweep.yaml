# `wandb sweep launch/wandb_sweep.yaml`, then one `wandb agent` per GPU. Put your experiment in the command.
# It tunes on the prompts held out of the data, so test the winner on others, with `draftsmith eval` and eval.path.
method: bayes
metric:
  name: test/speedup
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
  - eval.path=null
  - ${args_no_hyphens}
