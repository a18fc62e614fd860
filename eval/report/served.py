# HANDOVER: this whole file.
from typing import Any

from eval.report import engine
from eval.report.view import Report


def tuned_for(report: dict[str, Any], name: str, depth: int) -> Any:
    return Report(report).tuned_speculation(name, depth)


def tables(report: dict[str, Any]) -> Any:
    return engine.engine_tables(Report(report))


def notes(report: dict[str, Any]) -> Any:
    return engine.tuned_notes(Report(report))


def commands(report: dict[str, Any]) -> Any:
    return engine.measured_commands(Report(report))
