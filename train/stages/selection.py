"""Has the judge choose a finalist and its shape by speed, and copies the winner to best/."""

import gc
import shutil
from collections.abc import Sequence
from typing import Any

from distill import atomic
from distill.data import Conversation, Data
from distill.files import FORMAT_VERSION
from distill.run import RunFolder, ranks
from distill.run.origin import record_selection
from distill.runtime import needing_memory
from eval.judges import Judge
from eval.with_lookup import calibrate
from train.budget import Budget
from train.stages.training import FREE_MEMORY, Finalists
from train.stored.resume import keep_checkpoints


def stored_selection(run: RunFolder, judge: Judge) -> dict[str, Any] | None:
    """Return selection.json, unless the hardware, the engine or the way of decoding has changed since."""

    def read() -> dict[str, Any] | None:
        selection = _read_selection(run)
        is_same_cut = selection.get("min_confidence") == judge.inputs.config.eval.min_confidence
        return selection if is_same_cut and selection["runtime"] == _conditions(judge) else None

    return ranks.on_main(read)


def stored_finalist(run: RunFolder) -> Finalists | None:
    """Return the draft that the run selected under other conditions, which now only needs its shape chosen again."""
    selection = ranks.on_main(lambda: _read_selection(run))
    return Finalists(selection["steps"], {selection["checkpoint"]: run.best}) if selection else None


@needing_memory("while timing the finalists", FREE_MEMORY)
def select_draft(run: RunFolder, judge: Judge, finalists: Finalists, *, data: Data, budget: Budget) -> dict[str, Any]:
    """Select a finalist on the selection prompts, and return the content of selection.json."""
    gc.collect()  # Frees the optimisers' memory before the timing.
    settings = judge.inputs.config.eval
    prompts = budget.selection_prompts(data)
    drafts = {name: str(path) for name, path in finalists.checkpoints.items()}
    choice = judge.select(drafts, prompts, budget.select.timed_limit)
    selection = {
        "format_version": FORMAT_VERSION,
        "steps": finalists.steps,
        "checkpoint": choice.draft,
        "depth": choice.depth,
        "nodes": choice.nodes,
        "min_confidence": settings.min_confidence,
        "table": choice.table,
        "runtime": ranks.on_main(lambda: _conditions(judge)),
        "lookup_weights": _calibrate_lookup(judge, drafts[choice.draft], prompts) if settings.with_lookup else {},
    }
    if choice.tuning:
        selection["tuning"] = choice.tuning
    ranks.on_main(lambda: _store(run, selection, finalists))
    return selection


def _calibrate_lookup(judge: Judge, draft: str, prompts: Sequence[Conversation]) -> dict[str, float]:
    inputs = judge.inputs
    ids = [each.prompt for each in prompts]
    return ranks.on_first_replica(lambda: calibrate(inputs.bench, draft, ids, depth=max(inputs.config.eval.depths)))


def _read_selection(run: RunFolder) -> dict[str, Any]:
    return run.read("selection.json") if run.best.is_dir() else {}


def _conditions(judge: Judge) -> dict[str, Any]:
    return judge.conditions | {"engine": judge.engine_key} if judge.engine_key else judge.conditions


def _store(run: RunFolder, selection: dict[str, Any], finalists: Finalists) -> None:
    winner = finalists.checkpoints[selection["checkpoint"]]
    is_new = winner != run.best
    if is_new:
        with atomic(run.best, is_model=True) as scratch:
            shutil.copytree(winner, scratch)
    record_selection(run.best, selection)
    run.write("selection.json", selection)
    if is_new:
        keep_checkpoints(run.path, finalists.checkpoints)
