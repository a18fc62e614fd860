# HANDOVER
# ruff: noqa: F401
from distill.data import HeldOutRow as Request
from distill.data import sample_held_out as sample
