"""Trains a draft: holds the main job and its stages, and the commands that prepare data and export."""

from distill import forwarding  # Importing it makes the released paths work.
