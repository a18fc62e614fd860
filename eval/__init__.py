"""Measures drafts by real speculative decoding: it verifies, times, selects and reports."""
