"""The library: targets, drafters, objectives and data. No Hydra, no W&B, no process groups."""
