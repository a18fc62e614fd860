"""The main job and its stages."""
