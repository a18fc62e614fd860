"""Hydra configs, their schema, and the entry-point wrapper."""

from distill import forwarding  # Importing it makes the released paths work.
