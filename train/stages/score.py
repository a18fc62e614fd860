"""Scores the selected draft on the selection prompts, with the one figure that sweeps maximise."""

import os
from dataclasses import asdict
from typing import Any

from conf.sweeps import is_trial
from distill import digest
from distill.data import Data
from distill.run import RunFolder, ranks
from eval.judges import Judge
from train.budget import Budget
from train.tracking import Tracker


def score_draft(
    run: RunFolder, judge: Judge, selection: dict[str, Any], *, data: Data, budget: Budget, tracker: Tracker
) -> dict[str, Any]:
    """Log the score, and return the content of selection.json with it.

    A selection among one candidate has timed nothing, and gets a score only if a sweep needs one.
    """
    if "score" not in selection:
        score = _find_score(run, judge, selection, data=data, budget=budget)
        if score is None:
            return selection
        selection = selection | {"score": score}
        ranks.on_main(lambda: run.write("selection.json", selection))
    tracker.log_score(selection["steps"], selection["score"]["value"])
    return selection


def score_finished_run(run: RunFolder, judge: Judge, *, data: Data, budget: Budget) -> None:
    """Give a sweep the score of a run that was finished before it."""
    if not is_trial(judge.inputs.config):
        return
    selection = ranks.on_main(lambda: run.read("selection.json"))
    # Each trial of a W&B sweep is a new W&B run.
    if selection and ("score" not in selection or os.environ.get("WANDB_SWEEP_ID")):
        with Tracker(judge.inputs.config, run.path) as tracker:
            score_draft(run, judge, selection, data=data, budget=budget, tracker=tracker)


def _find_score(
    run: RunFolder, judge: Judge, selection: dict[str, Any], *, data: Data, budget: Budget
) -> dict[str, Any] | None:
    """Return the speedup that chose the draft. Accept length, which favours depth and size, serves only a replay."""
    config = judge.inputs.config
    prompts = budget.selection_prompts(data)
    timed = prompts[: budget.select.timed_limit]

    def score(value: float, measure: str, *basis: object) -> dict[str, Any]:
        """Hash what two scores must share to be comparable."""
        decoding = [asdict(config.sampling), config.eval.max_new_tokens, judge.conditions["device"]]
        return {"value": value, "measure": measure, "basis": digest([measure, decoding, *map(ascii, basis)])[:10]}

    if selection.get("tuning"):
        busiest = max(selection["tuning"], key=lambda level: level["concurrency"])
        return score(busiest["speedup"], "speedup", timed, config.serve.engine, busiest["concurrency"])
    if judge.inputs.ends_only:
        length = ranks.on_main(lambda: _accept_length(run, selection["checkpoint"]))
        return None if length is None else score(length, "accept_length", prompts, max(config.eval.depths))
    table = selection["table"]
    if not table and is_trial(config):
        table = judge.select({selection["checkpoint"]: str(run.best)}, prompts, budget.select.timed_limit).table
    chosen = selection["checkpoint"], selection["depth"], selection["nodes"]
    for row in table:
        if (row["draft"], row["depth"], row["nodes"]) == chosen:
            return score(row.get("steady", row["speedup"]["value"]), "speedup", timed)
    return None


def _accept_length(run: RunFolder, checkpoint: str) -> float | None:
    rows = (row for row in run.metrics() if f"step-{row['step']}" == checkpoint)
    return next((row["select/accept_length"] for row in rows if "select/accept_length" in row), None)
