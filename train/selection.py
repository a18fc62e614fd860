"""Defines the stage that chooses a finalist and its depth by speed: in our own loop, or in the user's engine."""

import gc
import shutil
from collections.abc import Sequence
from typing import Any

from distill import atomic, write_json
from distill.drafters import load_draft
from distill.run import ranks, read_settings
from distill.run.origin import record_selection
from distill.runtime import needing_memory
from eval.report.record import FORMAT_VERSION
from eval.select import Comparison
from eval.served.session import records
from train.calibrate import calibrate
from train.stages import FREE_MEMORY, Finalists, JobStage
from train.stored.resume import keep_checkpoints


class Selection(JobStage):
    """Times the finalists in each shape on the selection prompts, calibrates the winner, and copies it to best/."""

    on_one_replica = True

    @property
    def conditions(self) -> dict[str, Any]:
        return self.job.timed_on

    def load(self) -> dict[str, Any] | None:
        """Return selection.json, unless the hardware, the engine or the way of decoding has changed since."""
        job = self.job
        selection = self.job.stored("selection.json")
        cut = selection.get("min_confidence", read_settings(job.folder)["config"]["eval.min_confidence"])
        is_current = (selection.get("runtime"), cut) == (self.conditions, job.config.eval.min_confidence)
        return selection if is_current else None

    @needing_memory("while timing the finalists", FREE_MEMORY)
    def compute(self, given: Finalists) -> dict[str, Any]:
        gc.collect()  # Frees the optimisers' memory before the timing.
        job = self.job
        config = self.job.config
        depths = config.eval.depths
        nodes = [0, *config.eval.tree_nodes]
        checkpoint, depth, size = (next(iter(given.checkpoints)), depths[0], 0)
        table = []
        if job.target.has_layers and max(map(len, (given.checkpoints, depths, nodes))) > 1:
            drafts = {name: load_draft(str(path), job.target) for name, path in given.checkpoints.items()}
            timed = Comparison.run(
                job.bench, drafts, depths, job.selection[: job.select.timed_limit], "Selecting", nodes
            )
            comparison = timed.by_round_costs(job.bench, drafts)
            checkpoint, depth, size = comparison.winner
            table = comparison.table()
        return self._record(given, checkpoint, depth, size, table)

    def _record(
        self, given: Finalists, checkpoint: str, depth: int, nodes: int, table: Sequence[Any]
    ) -> dict[str, Any]:
        """Calibrate the winner, and return the content of selection.json."""
        job = self.job
        self._finalists = given.checkpoints
        shape = {"depth": depth, "nodes": nodes, "min_confidence": job.bench.min_confidence}
        chosen = {"steps": given.steps, "checkpoint": checkpoint, **shape, "table": table, "runtime": self.conditions}
        held_out = [conversation.prompt for conversation in job.selection]
        path = str(given.checkpoints[checkpoint])
        deepest = max(job.config.eval.depths)
        weights = calibrate(job.bench, path, held_out, deepest) if job.target.has_layers else {}
        return {"format_version": FORMAT_VERSION} | chosen | {"lookup_weights": weights}

    def save(self, result: dict[str, Any]) -> None:
        folder = self.job.folder
        winner = self._finalists[result["checkpoint"]]
        if is_new := winner != folder / "best":
            with atomic(folder / "best", is_model=True) as scratch:
                shutil.copytree(winner, scratch)
        record_selection(folder / "best", result)
        write_json(folder / "selection.json", result)
        if is_new:
            keep_checkpoints(folder, self._finalists)


class EngineSelection(Selection):
    """Chooses the finalist, and its settings at each concurrency, in the engine of `serve.launch`."""

    on_one_replica = False

    @property
    def conditions(self) -> dict[str, Any]:
        return self.job.timed_on | {"engine": self.job.session.key}

    def begin(self) -> None:
        """Serve an untrained draft, so that an engine that cannot do so stops the job before any training."""
        if not ranks.on_main(lambda: self.job.stored("selection.json")):
            self.job.session.check([conversation.prompt for conversation in self.job.selection])

    def compute(self, given: Finalists) -> dict[str, Any]:
        names = {str(path): name for name, path in given.checkpoints.items()}
        tuned = self.job.session.tune(list(names), [conversation.prompt for conversation in self.job.selection])
        path, speculation = tuned[max(tuned)].setting
        chosen = ranks.on_first_replica(lambda: self._record(given, names[str(path)], speculation.depth, 0, []))
        return chosen | {"tuning": records(tuned)}
