_target_: distill.objectives.acceptance.Lk
eta: 3.0   # forward KL's share is exp(-eta * acceptance)
