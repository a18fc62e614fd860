"""Lets the user's own engine decide: starts it, tunes its speculation, and measures a draft there."""
