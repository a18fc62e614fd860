"""Holds the parts of `bench.gpu_proof`, a file for each."""
