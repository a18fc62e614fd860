"""Training objectives, and the chunked loss that applies them."""
