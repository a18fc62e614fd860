# HANDOVER
# ruff: noqa: F401
from distill.data import EVERY_SPLIT
