_target_: distill.objectives.divergences.CrossEntropy
