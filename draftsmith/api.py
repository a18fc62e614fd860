"""The commands as functions. Each takes the command's override strings, and raises `UserError` on a mistake."""

import json
from collections.abc import Callable, Sequence
from typing import Any

from conf.compose import compose_config
from conf.mistakes import user_errors
from conf.process import connect_ranks
from conf.schema import Config
from eval.run import run_evaluation
from train.distill import run_job
from train.plan import run_plan
from train.refresh import run_cycle


def distill(*overrides: str) -> dict[str, Any]:
    """Train, select and test a draft as `draftsmith distill` does, and return the content of report.json.

    A dry run returns the content of data.json, and `run.test=false` that of selection.json.
    """
    return _run(run_job, overrides)


def evaluate(*overrides: str) -> dict[str, Any]:
    """Measure a draft as `draftsmith eval` does, and return the content of report.json."""
    return _run(run_evaluation, overrides)


def plan(*overrides: str) -> dict[str, Any]:
    """Forecast a draft's speedup and a run's cost as `draftsmith plan` does, and return the content of plan.json."""
    return _run(run_plan, overrides)


def refresh(*overrides: str) -> dict[str, Any]:
    """Run one cycle as `draftsmith refresh` does, and return its line of history.jsonl."""
    return _run(run_cycle, overrides)


def _run(job: Callable[[Config], dict[str, Any]], overrides: Sequence[str]) -> dict[str, Any]:
    with user_errors():
        config = compose_config(overrides)
        connect_ranks(config)
        return json.loads(json.dumps(job(config)))  # Equal to the file, so with lists in place of tuples.
