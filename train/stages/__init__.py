"""Holds the main job's stages: start, replies, training, selection, probe and report.

Each stores its result in the run's folder, so that a repeated job goes on after the last finished one. Every rank
calls every stage.
"""
