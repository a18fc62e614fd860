# HANDOVER
# ruff: noqa: F401
from distill.data import FIELDS
