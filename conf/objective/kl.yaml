_target_: distill.objectives.divergences.ForwardKl
