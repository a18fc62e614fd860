"""Writes a result into a run's folder."""

import json
from pathlib import Path

from distill import redacted, write_text
from distill.run import RunFolder
from eval.report.display import render_page
from eval.report.record import Record, report_of, samples_of
from eval.result import Result


def write_result(folder: Path, result: Result, min_speedup: float | None) -> Record:
    """Write the result's three files, and return the content of report.json."""
    report = report_of(result, min_speedup)
    write_text(folder / "samples.jsonl", "".join(json.dumps(row) + "\n" for row in samples_of(result)), verbatim=True)
    write_report(folder, report)
    return report


def write_report(folder: Path, report: Record) -> None:
    """Write report.html and then report.json, which goes last because it marks the run as finished."""
    write_text(folder / "report.html", render_page(redacted(report)), verbatim=True)
    RunFolder(folder).write("report.json", report)
