_target_: distill.drafters.mtp.MtpRecipe
depth: 3            # steps unrolled when training begins
final_depth: null   # and when it ends; null for the largest of eval.depths
deep_share: 0.3     # the share of steps at final_depth
init: null          # a saved head to start from; null for the one in the target's files
lora_rank: 0        # 0 trains in full
