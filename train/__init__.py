"""Trains a draft: holds the main job and its stages, and the commands that prepare data and export."""
