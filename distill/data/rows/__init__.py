"""Turns a row of any shape into a `Chat`. `parse.py` has the steps in order."""

from distill.data.values import BadRow, batches  # HANDOVER
