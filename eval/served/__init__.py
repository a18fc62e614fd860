"""Lets the user's own engine decide: starts it or reaches it, tunes its speculation, and measures a draft there."""
