"""Refreshes a draft through a week of model-written traffic, which changes its topic once and its language once.

Each day adds `--rows` prompts to the logs, and runs one cycle in a process of its own. Drafts are replayed on
`--tested` other prompts of each kind. On a day of change, a draft is also trained from scratch on that day's logs, with
four times the cycle's replies and training. Finished days in `--folder` are not repeated.
"""

import argparse
import subprocess
import sys
from pathlib import Path

from bench.common import run_benchmark, show
from bench.traffic.jobs import Jobs, count_rounds
from bench.week.traffic import prompts_of
from conf.compose import compose_config
from conf.schema import Config
from distill.run import RunFolder
from eval.inputs import Inputs
from eval.prompts import read_data
from eval.stats import pooled_accept_length
from train.distill import run_job
from train.live.folder import PROMOTED, Cycle, LiveFolder

_DAYS = ("python", "python", "python", "travel", "travel", "french", "french")
_BUDGET = 4


def measure(config: Config, options: argparse.Namespace) -> None:
    folder = Path(options.folder).absolute()
    jobs = Jobs(config, folder, rows=options.rows, tested=options.tested)
    live = LiveFolder(folder / "live")
    (folder / "logs").mkdir(parents=True, exist_ok=True)
    prompts = {kind: iter(prompts_of(kind, jobs.tested + _DAYS.count(kind) * jobs.rows)) for kind in _DAYS}

    def take(kind: str, count: int) -> list[dict[str, str]]:
        return [{"prompt": next(prompts[kind])} for _ in range(count)]

    tests = {kind: jobs.answer(f"test-{kind}", take(kind, jobs.tested)) for kind in prompts}

    def length(run: Path, kind: str) -> float:
        return pooled_accept_length(count_rounds(run, *tests[kind]))

    days = []
    changes = []
    for day, kind in enumerate(_DAYS, 1):
        log = jobs.save(f"logs/day-{day}", take(kind, jobs.rows))
        if len(live.history()) < day:
            _refresh(config, live, folder / "logs")
        cycle = live.history()[day - 1]
        first, before, after = (live.run(number).best for number in (1, cycle.in_service or 1, _left_by(cycle)))
        days.append([day, kind, cycle.action, cycle.seconds, length(first, kind), length(after, kind)])
        if kind not in _DAYS[: day - 1] and day > 1:
            scratch = _from_scratch(config, live.run(day), log, folder / f"scratch-{day}")
            rivals = [(kind, "from scratch", scratch)]
            rivals += [(old, "the day before", before) for old in dict.fromkeys(_DAYS[: day - 1])]
            for tested, name, rival in rivals:
                theirs, ours = (length(each, tested) for each in (rival, after))
                changes.append([day, tested, name, theirs, ours, f"{ours / theirs:.0%}"])
    show("A week", ["Day", "Traffic", "Action", "Seconds", "Frozen draft", "Refreshed draft"], days)
    columns = ["Day", "Tested on", "Held against", "That draft", "Refreshed draft", "Ratio"]
    show("One cycle after a change", columns, changes)


def _left_by(cycle: Cycle) -> int:
    """Return the cycle whose draft was current after this one."""
    return cycle.cycle if cycle.action == PROMOTED else cycle.in_service or 1


def _refresh(config: Config, live: LiveFolder, logs: Path) -> None:
    command = [sys.executable, "-m", "train.refresh", *config.overrides, f"live={live.path}", f"data.path={logs}"]
    subprocess.run([*command, f"refresh.keep={len(_DAYS)}"], stdout=sys.stderr, check=True)


def _from_scratch(config: Config, cycle: RunFolder, log: Path, folder: Path) -> Path:
    """Train on one day's logs with `_BUDGET` times its cycle's replies, for as many epochs. Variants supply them."""
    summary = cycle.read("data.json")
    replies = _BUDGET * (summary["used"]["training"] + summary.get("variants", 0))
    own = [*config.overrides, f"data.path={log}", f"run.dir={folder}", "run.test=false"]
    prompts = len(read_data(Inputs(compose_config(own))).splits.training)
    run_job(compose_config([*own, f"replies.per_prompt={round(replies / prompts)}"]))
    return folder


if __name__ == "__main__":
    run_benchmark(measure, folder="runs/week", rows=220, tested=64)
