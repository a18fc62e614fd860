"""Holds the outlook against real runs with more prompts, and a run in two parts against one of twice the budget.

`--parts` names some of outlook and extend. `--prompts` is the size of the pilot, and of the first part. Finished runs
in `--folder` are not repeated.
"""

import argparse
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from bench.common import run_benchmark, show
from conf.compose import compose_config
from conf.schema import Config
from distill.run import RunFolder
from eval.counts import Counted, counted_accept_length, paired_changes
from eval.diagnosis import count_rounds
from eval.inputs import Inputs
from eval.judges import open_local_judge
from eval.prompts import read_training
from eval.stored import tested_runs
from train.distill import run_job
from train.stored.laps import read_laps

_SCALES = (4, 10)


@dataclass
class Runs:
    """Runs jobs on one workload, and counts their drafts' rounds along the test replies of the pilot."""

    config: Config
    folder: Path
    prompts: int

    @cached_property
    def _data(self) -> str:
        """Return the prompts' file. `data=self` would write another one for each limit."""
        largest = compose_config([*self.config.overrides, f"data.limit={max(_SCALES) * self.prompts}"])
        return read_training(Inputs(largest)).sources[0].path

    def run(self, name: str, *own: str) -> RunFolder:
        run = RunFolder(self.folder / name)
        run_job(compose_config([*self.config.overrides, f"data.path={self._data}", f"run.dir={run.path}", *own]))
        return run

    @cached_property
    def pilot(self) -> RunFolder:
        return self.run("pilot", f"data.limit={self.prompts}")

    def count(self, run: RunFolder) -> list[Counted]:
        inputs = Inputs(self.config)
        features = open_local_judge(inputs, self.folder).features
        depth = self.pilot.read("report.json")["depth"]
        return count_rounds(
            inputs, tested_runs(self.pilot.path, self.config), str(run.best), depth=depth, features=features
        )


def check_outlook(runs: Runs) -> None:
    report = runs.pilot.read("report.json")
    forecasts = {row["scale"]: row for row in report["outlook"]}
    rows = []
    for scale in _SCALES:
        real = counted_accept_length(
            runs.count(runs.run(f"{scale}x", f"data.limit={scale * runs.prompts}", "run.test=false"))
        )
        forecast = forecasts[scale]["accept_length"]
        interval = "{value:.2f} ({low:.2f} to {high:.2f})".format_map(forecast)
        rows.append([scale, interval, real, f"{forecast['value'] / real - 1:+.1%}", forecasts[scale]["minutes"]])
    seconds, _ = read_laps(runs.pilot)
    added = seconds["probe"] / (sum(seconds.values()) - seconds["probe"])
    title = (
        f"The outlook from an accept length of {report['accept_length']:.2f}. Its probe added {added:.1%} to the job"
    )
    show(title, ["Scale", "Forecast", "Measured", "Error", "Forecast minutes"], rows)


def check_extend(runs: Runs) -> None:
    steps = runs.pilot.read("selection.json")["steps"]
    rows = []
    for name, prompts in (("steps", runs.prompts), ("data", 2 * runs.prompts)):
        common = f"data.limit={prompts}", "run.test=false"
        whole = runs.count(runs.run(f"whole-{name}", *common, f"train.max_steps={2 * steps}"))
        parts = runs.count(
            runs.run(f"parts-{name}", *common, f"train.max_steps={steps}", f"run.extend={runs.pilot.path}")
        )
        rows.append([prompts, *map(counted_accept_length, (whole, parts)), str(paired_changes(parts, whole)[0].ratio)])
    title = f"{2 * steps} steps at once, and after a first part of {steps} on {runs.prompts} prompts"
    show(title, ["Prompts", "One run", "Two parts", "Ratio"], rows)


_PARTS = {"outlook": check_outlook, "extend": check_extend}


def measure(config: Config, options: argparse.Namespace) -> None:
    runs = Runs(config, Path(options.folder).absolute(), options.prompts)
    for part in options.parts.split():
        _PARTS[part](runs)


if __name__ == "__main__":
    run_benchmark(measure, parts=" ".join(_PARTS), folder="runs/growth", prompts=384)
