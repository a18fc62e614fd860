"""Logs a run's metrics to metrics.jsonl and to W&B. Only rank 0 logs."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Self

from conf.schema import Config
from distill import Finding, write_text
from distill.files import writing
from distill.run import CollectiveExit, RunFolder, ranks
from eval.report.view import Record, Report
from eval.result import RIVALS
from train.wandb_run import WandbRun

SCORE = "select/score"  # What sweeps maximise.


class Tracker:
    """Appends metrics to metrics.jsonl, which is the run's record, and passes them on to W&B."""

    def __init__(self, config: Config, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"
        self._folder = RunFolder(folder)
        self._wandb = WandbRun(config, folder)
        self.rewind()
        ranks.on_main(self._wandb.start)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if ranks.is_main():
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps({"step": step} | metrics) + "\n")
            self._wandb.log({"step": step} | metrics)

    def log_score(self, step: int, score: float) -> None:
        """Add the score to the row of the last evaluation, in place of any earlier one."""
        if ranks.is_main():
            rows = self._folder.metrics()
            for row in rows:
                if row["step"] == step and "select/accept_length" in row:
                    row[SCORE] = score
            self._replace(rows)
            self._wandb.log({"step": step, SCORE: score})

    def show_progress(self, metrics: dict[str, float]) -> None:
        """Send metrics to W&B alone, since the record begins with the first step."""
        if ranks.is_main():
            self._wandb.log(metrics)

    def show_findings(self, findings: Iterable[Finding]) -> None:
        if ranks.is_main():
            self._wandb.show_findings(findings)

    def conclude(self, step: int, record: Record) -> None:
        """Log the test's result from the content of report.json. Call it on rank 0."""
        report = Report(record)
        self.log(step, _test_metrics(report))
        self._wandb.conclude(report)

    def rewind(self, step: float = float("inf")) -> None:
        """Drop any broken line, and the rows after `step`: a resumed run takes the steps since its last save again."""
        if ranks.is_main() and self.path.exists():
            self._replace(row for row in self._folder.metrics() if row["step"] <= step)

    def _replace(self, rows: Iterable[Record]) -> None:
        write_text(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._wandb.finish(error)
        if error is CollectiveExit:  # The launcher kills rank 0 once another rank has ended.
            ranks.gather(None)


def _test_metrics(report: Report) -> dict[str, float]:
    """Return the headline's figures, and those of each alternative and each level of concurrency."""
    metrics = {"test/accept_length": report["accept_length"], "test/depth": report["depth"]}
    rows = {name: report[name] for name in ("alone", *RIVALS, "loop") if report.get(name)}
    rows |= {f"concurrency_{row['concurrency']}": row for row in report.get("concurrency", ())}
    for name, row in rows.items():
        for key in ("accept_length", "depth", "seconds_per_token"):
            if key in row:
                metrics[f"test/{name}/{key}"] = row[key]
        for key in ("speedup", "against_winner"):
            if row.get(key):
                metrics[f"test/{name}/{key}"] = row[key]["value"]
    if speedup := report["speedup"]:
        metrics |= {f"test/speedup_{side}": speedup[side] for side in ("low", "high") if speedup[side] is not None}
        metrics["test/speedup"] = speedup["value"]
    return metrics
