"""Formats other than the native one, and the model card."""
