# HANDOVER
# ruff: noqa: F401
from distill.data import parse_choice as reply_of
