_target_: distill.objectives.acceptance.TotalVariation
