_target_: distill.drafters.mtp.MtpRecipe
depth: 3       # steps unrolled in training
init: null     # a saved head to start from; null for the one in the target's files
lora_rank: 0   # 0 trains in full
