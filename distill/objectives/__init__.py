"""Defines the training objectives, and the chunked loss that applies them."""
