# HANDOVER
# ruff: noqa: F401
from distill.data import append_reply as with_reply
from distill.data import request_flags
