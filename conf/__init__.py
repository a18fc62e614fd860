"""Holds the Hydra configs, their schema, and the wrapper that every command starts through."""
