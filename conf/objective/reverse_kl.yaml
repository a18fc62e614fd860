_target_: distill.objectives.divergences.ReverseKl
