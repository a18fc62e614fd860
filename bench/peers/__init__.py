"""Holds our drafts against those that speculators and SpecForge train from the same replies."""
