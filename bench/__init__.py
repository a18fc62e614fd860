"""Benchmarks against peers and the limits of the machine."""
