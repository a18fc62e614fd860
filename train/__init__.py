"""The main job and its stages."""

from distill import forwarding  # Importing it makes the released paths work.
