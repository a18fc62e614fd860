"""Stores in a run's folder what the run needs to resume."""
