# The multi-token prediction head in the target's own files, fine-tuned.
defaults:
  - /dataclass/MtpRecipe@_here_
_target_: distill.drafters.mtp.MtpRecipe
