"""HANDOVER: delete this file."""

from eval.served.costs import is_close_call, level_plan

__all__ = ["is_close_call", "level_plan"]
