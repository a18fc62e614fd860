"""Drafter families behind one interface."""
