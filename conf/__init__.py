"""Holds the Hydra configs, their schema, and the wrapper that every command starts through."""

from distill import forwarding  # Importing it makes the released paths work.
