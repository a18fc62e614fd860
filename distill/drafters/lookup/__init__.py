"""Implements prompt lookup, which needs no weights."""
