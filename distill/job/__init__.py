"""Holds what every job shares: its ranks, its signals, its folder, and the notion of a stage."""

from distill.job.folder import locked, read_settings, require_same_weights, write_settings
from distill.job.signals import CollectiveExit, deferred_signals, exit_on_signals
from distill.job.stage import Stage, run_stages
