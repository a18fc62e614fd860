"""Holds `bench.week`, and the traffic that it serves."""
