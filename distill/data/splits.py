# HANDOVER
# ruff: noqa: F401
from distill.data import Data, IsSeen, Limits, held_out_count, only_test, split_data
from distill.data import unseen_rows as unseen
from distill.files import FORMAT_VERSION
