"""Runs the tests that need a GPU. They cover graphs, precision, and loading FP8, MXFP4 and hybrids without the Hub."""

import functools
from collections import Counter
from pathlib import Path
from typing import Any

from bench.proof.base import Cells, Part, Row, Setup

_TESTS = Path(__file__).parents[2] / "tests"
_GROUPS = {"whole jobs": "main_job", "flex": "flex_attention", "the rest": "not main_job and not flex_attention"}
_OUTCOMES = "passed", "skipped"


class _Outcomes:
    """Counts the tests by their outcome, as a plugin of pytest."""

    def __init__(self) -> None:
        self.counts = Counter[str]()

    def pytest_runtest_logreport(self, report: Any) -> None:
        if report.when == "call" or not report.passed:
            self.counts[report.outcome] += 1


def gpu_test_files() -> list[str]:
    """List the files that have tests for a GPU. Collecting all files would take far longer."""
    return sorted(str(path) for path in _TESTS.rglob("test_*.py") if "mark.gpu" in path.read_text())


def run_tests(expression: str) -> Cells:
    import pytest  # Only this part needs it.

    outcomes = _Outcomes()
    if pytest.main(["-q", "-m", "gpu", "-k", expression, *gpu_test_files()], plugins=[outcomes]):
        raise RuntimeError(f"The tests ended with {dict(outcomes.counts)}.")
    return [outcomes.counts[name] for name in _OUTCOMES]


def rows(setup: Setup) -> list[Row]:
    groups = setup.size(_GROUPS, {"one test": "a_second_prompt"})
    return [Row(name, "", functools.partial(run_tests, expression)) for name, expression in groups.items()]


PART = Part("The GPU tests", ["Passed", "Skipped"], rows)
