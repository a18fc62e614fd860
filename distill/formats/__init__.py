"""Writes the file formats that a draft is exported to."""

FLAT = "native"  # The value of `format` that asks for the flat layout of best/.
