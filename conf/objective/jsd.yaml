_target_: distill.objectives.divergences.JensenShannon
