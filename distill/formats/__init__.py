"""Writes the file formats that a draft is exported to."""
