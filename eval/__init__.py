"""Real speculative decoding: verification, timing, selection and the report."""

from distill import forwarding  # Importing it makes the released paths work.
