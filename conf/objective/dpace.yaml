_target_: distill.objectives.acceptance.Dpace
smoothing: 0.5   # the least that the draft's confidence in a token counts as
