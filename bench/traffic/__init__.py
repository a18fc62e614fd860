"""Holds the parts of `bench.traffic`, a file for each."""
