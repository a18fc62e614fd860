"""Builds, writes and prints the report on a running engine: its counts beside our prediction, by concurrency."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill import atomic, write_json, write_text
from distill.engines.server import Wave
from eval.decode import Decoded
from eval.report import DEFINITIONS, FORMAT_VERSION, words
from eval.report.display import print_tables, render
from eval.stats import accept_length, paired_ratio
from eval.verdict import explain_verdict, with_verdict

_TOLERATED_GAP = 0.05
_NO_BASELINE = "Inconclusive. A speedup needs a second server with no draft: serve.baseline_url."


def engine_report(
    setting: dict[str, Any],
    levels: dict[int, list[list[Wave]]],
    predicted: Sequence[Decoded],
    min_speedup: float | None,
) -> dict[str, Any]:
    """Build the report, headed by concurrency 1. `levels` maps a concurrency to each server's waves, draft's first."""
    ours = {tuple(run.prompt_ids): run for run in predicted}
    rows, alone = [_level(count, served, ours) for count, served in levels.items()], levels[1][0]
    per_prompt: list[dict[str, Any]] = []
    for wave in alone:
        run = ours.get(wave.prompts[0])
        same = {"predicted_rounds": run and len(run.rounds), "same_output": run and run.output_ids == wave.outputs[0]}
        per_prompt.append({"tokens": wave.tokens, "rounds": wave.rounds} | same)
    report = {"format_version": FORMAT_VERSION, **setting, **rows[0], "prompts": len(alone), "concurrency": rows}
    report |= {"per_prompt": per_prompt, "min_confidence": 0.0}
    report["verdict_for"] = {"engine": setting["engine"], "concurrency": 1}
    report["definitions"] = {"accept_length": DEFINITIONS["accept_length"]}
    report["warnings"] = list(_warnings(report))
    if report["speedup"] is None:
        return report | {"verdict": "inconclusive", "min_speedup": min_speedup, "more_prompts": None}
    return with_verdict(report, min_speedup)


def _level(count: int, served: list[list[Wave]], ours: dict[Any, Decoded]) -> dict[str, Any]:
    drafted, plain = served[0], served[1] if len(served) > 1 else None
    rounds, prompts = sum(wave.rounds for wave in drafted), [prompt for wave in drafted for prompt in wave.prompts]
    times = [[(wave.seconds, wave.tokens) for wave in side] for side in served]
    rates = [sum(wave.tokens for wave in side) / sum(wave.seconds for wave in side) for side in served]
    return {
        "concurrency": count,
        "requests": len(prompts),
        "accept_length": sum(wave.emitted for wave in drafted) / rounds if rounds else 1.0,
        "predicted_accept_length": accept_length([ours[prompt] for prompt in prompts]) if ours else None,
        "speedup": plain and asdict(paired_ratio(times[1], times[0])),
        "tokens_per_second": rates[0],
        "baseline_tokens_per_second": plain and rates[1],
        "speculative": {"tokens": sum(wave.tokens for wave in drafted), "rounds": rounds}
        | {key: sum(getattr(wave.counters, key) for wave in drafted) for key in ("proposed", "accepted")},
    }


def _warnings(report: dict[str, Any]) -> Iterator[str]:
    measured, predicted = report["accept_length"], report["predicted_accept_length"]
    greedy = not report["sampling"]["temperature"]
    if predicted and abs(measured - predicted) > _TOLERATED_GAP * predicted:
        cause = "the server's draft, taps, precision and early stopping"
        cause = cause if greedy else "whether the engine drafts greedily"
        yield f"The engine's accept length is {measured / predicted - 1:+.0%} off the prediction. Check {cause}."
    if slower := [
        str(row["concurrency"]) for row in report["concurrency"] if row["speedup"] and row["speedup"]["value"] < 1
    ]:
        yield f"Slower than plain decoding at concurrency {', '.join(slower)}."


def _tables(report: dict[str, Any]) -> list[words.Table]:
    columns = ["Concurrency", "Requests", "Predicted accept length", "Measured"]
    columns += ["Tokens/s", "Without the draft", "Speedup"]
    formats = {"concurrency": "d", "requests": "d", "predicted_accept_length": ".2f", "accept_length": ".2f"}
    formats |= {"tokens_per_second": ".1f", "baseline_tokens_per_second": ".1f"}
    rows = []
    for row in report["concurrency"]:
        cells = ["" if row[key] is None else format(row[key], digits) for key, digits in formats.items()]
        rows.append([*cells, words.ratio(row["speedup"])])
    return [words.Table(f"{report['engine']} at depth {report['depth']}", columns, rows)]


def _notes(report: dict[str, Any]) -> Iterator[str]:
    rows = report["per_prompt"]
    sampling = ", ".join(f"{key} {value:g}" for key, value in report["sampling"].items())
    sampling = sampling if report["sampling"]["temperature"] else "greedy"
    yield f"{len(rows)} prompts, {sampling}, up to {report['max_new_tokens']} tokens, prefill and HTTP included."
    if report["predicted_accept_length"] is None:
        yield "Pass draft=<folder> for a prediction beside the measurement."
    elif not report["sampling"]["temperature"]:
        same = [row for row in rows if row["same_output"]]
        equal = sum(row["rounds"] == row["predicted_rounds"] for row in same)
        yield f"{len(same)} outputs equal those of our own loop, and {equal} of them took the same number of rounds."


def _verdict(report: dict[str, Any]) -> str:
    return explain_verdict(report) if report["speedup"] else _NO_BASELINE


def write_engine_report(folder: Path, report: dict[str, Any], alone: Sequence[Wave]) -> None:
    with atomic(folder / "samples.jsonl") as scratch, scratch.open("w") as samples:
        for wave, row in zip(alone, report["per_prompt"], strict=True):
            ids = {"prompt_ids": wave.prompts[0], "output_ids": wave.outputs[0], "rounds": None}  # Engines give sums.
            counts = {"verifications": row["rounds"], "engine": wave.counters._asdict(), "seconds": wave.seconds}
            samples.write(json.dumps(ids | counts) + "\n")
    page = render("engine.html", r=report, tables=_tables(report), notes=list(_notes(report)), verdict=_verdict(report))
    write_text(folder / "report.html", page)
    write_json(folder / "report.json", report)


def print_engine_report(report: dict[str, Any], folder: Path) -> None:
    lines = [*_notes(report), *(f"Warning: {warning}" for warning in report["warnings"])]
    print_tables(_tables(report), [*lines, f"Verdict: {_verdict(report)}", f"Report: {folder / 'report.html'}"])
