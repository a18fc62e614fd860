"""Implements prompt lookup, which needs no weights, and its pairing with a draft."""
