# HANDOVER
# ruff: noqa: F401
from distill.data import NEEDS_TEMPLATE, SelfPrompts
