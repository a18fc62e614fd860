"""Turns a row of any shape into a `Chat`. `parse.py` has the steps in order."""
