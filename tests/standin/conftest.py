"""These tests read the stand-in's own counts, so they run under `python -m bench.standin pytest` alone."""

import pytest
import torch

from bench.standin.ledger import LEDGER


def pytest_runtest_setup(item):
    if not (torch.cuda.is_available() and torch.cuda.get_device_name() == "Stand-in"):
        pytest.skip("runs on the stand-in, which tests/test_standin.py starts")


@pytest.fixture(autouse=True)
def ledger():
    LEDGER.errors.clear()
    LEDGER.waits.clear()
    return LEDGER
