"""Turns a `Chat` into tokens with the target's chat template, and checks what the template loses."""
