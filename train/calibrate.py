"""HANDOVER: delete this file."""

from eval.with_lookup import calibrate

__all__ = ["calibrate"]
