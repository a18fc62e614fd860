"""Writes the target's replies to many prompts at once."""

from distill.targets.generation.base import stored_form
from distill.targets.generation.writer import ReplyWriter
