"""The file formats that a draft is exported to."""
