"""Benchmarks Draftsmith against its peers and against the limits of the machine."""
