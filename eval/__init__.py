"""Real speculative decoding: verification, timing, selection and the report."""
