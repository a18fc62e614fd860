"""Holds what every job shares: its ranks, its signals and its folder."""

from distill.run.folder import RunFolder
from distill.run.signals import CollectiveExit, deferred_signals, exit_on_signals
