"""Words the report on a running engine: its counts beside our prediction, by concurrency."""

from collections.abc import Iterator
from typing import Any

from eval.report import words


def tables(report: dict[str, Any]) -> list[words.Table]:
    columns = ["Concurrency", "Requests", "Predicted accept length", "Measured"]
    columns += ["Tokens/s", "Without the draft", "Speedup"]
    formats = {"concurrency": "d", "requests": "d", "predicted_accept_length": ".2f", "accept_length": ".2f"}
    formats |= {"tokens_per_second": ".1f", "baseline_tokens_per_second": ".1f"}
    rows = []
    for row in report["concurrency"]:
        cells = ["" if row[key] is None else format(row[key], digits) for key, digits in formats.items()]
        rows.append([*cells, words.ratio(row["speedup"])])
    return [words.Table(f"{report['engine']} at depth {report['depth']}", columns, rows)]


def notes(report: dict[str, Any]) -> Iterator[str]:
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
