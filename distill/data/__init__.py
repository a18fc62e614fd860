"""Prompts: reading, rendering and splitting. Training and evaluation share this code."""
