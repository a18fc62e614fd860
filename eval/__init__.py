"""Measures drafts by real speculative decoding: it verifies, times, selects and reports."""

from distill import forwarding  # Importing it makes the released paths work.
