"""Metrics go to metrics.jsonl, which is the record, and to W&B. Only rank 0 logs."""

import json
from pathlib import Path
from typing import Any, Self

from conf import ranks
from conf.schema import Config
from conf.signals import AgreedStop
from distill.files import atomic, writing
from train.wandb_run import WandbRun


class Tracker:
    def __init__(self, config: Config, folder: Path) -> None:
        self.path, self._wandb = folder / "metrics.jsonl", WandbRun(config, folder)
        self.rewind()
        ranks.on_main(self._wandb.start)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        if ranks.is_main():
            with writing(self.path), self.path.open("a") as file:
                file.write(json.dumps({"step": step} | metrics) + "\n")
            self._wandb.log({"step": step} | metrics)

    def conclude(self, step: int, report: dict[str, Any]) -> None:
        speedup = report["speedup"]
        metrics = {f"test/{key}": report[key] for key in ("accept_length", "depth")}
        metrics |= {f"test/speedup_{side}": speedup[side] for side in ("low", "high") if speedup[side] is not None}
        self.log(step, metrics | {"test/speedup": speedup["value"]})
        self._wandb.conclude(report)

    def rewind(self, step: float = float("inf")) -> None:
        """Forget a line that was cut, and what was logged after the last save: those steps will be taken again."""
        if ranks.is_main() and self.path.exists():
            with atomic(self.path) as scratch:
                scratch.write_text("".join(json.dumps(row) + "\n" for row in self._rows() if row["step"] <= step))

    def _rows(self) -> list[dict[str, Any]]:
        rows = []
        for line in self.path.read_text(errors="replace").splitlines():
            try:
                rows.append(json.loads(line))
            except ValueError:  # A node that dies can also leave zeros.
                continue
        return rows

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        self._wandb.finish(error)
        if error is AgreedStop:  # The launcher kills rank 0 once another rank has ended.
            ranks.gather(None)
