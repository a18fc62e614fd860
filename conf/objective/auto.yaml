# kl when greedy, and accept when sampling.
_target_: distill.objectives.mix.Auto
