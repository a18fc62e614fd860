"""Hydra configs, their schema, and the entry-point wrapper."""
