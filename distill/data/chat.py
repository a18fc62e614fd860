# HANDOVER
# ruff: noqa: F401
from distill.data import Template
from distill.data import request_form as as_request
