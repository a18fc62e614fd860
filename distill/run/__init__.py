"""Holds what every job shares: its ranks, its signals and its folder."""

from distill.run.folder import RunFolder, locked, read_settings, require_same_weights, write_settings
from distill.run.signals import CollectiveExit, deferred_signals, exit_on_signals
