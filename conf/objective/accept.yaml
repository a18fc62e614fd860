_target_: distill.objectives.acceptance.Accept
warmup: 0.3      # the share of training over which it takes over from forward KL
kl_weight: 0.1   # what forward KL keeps
