"""Keeps the findings of a run's stages in its folder, so that a resumed job still reports them."""

from collections.abc import Iterable
from dataclasses import asdict
from pathlib import Path
from typing import Any

from distill import Finding, read_json, write_json

FILE = "findings.json"
FORMAT_VERSION = 1


def keep_findings(folder: Path, stage: str, findings: Iterable[Finding]) -> None:
    """Store what a stage has found, in place of what it found in an earlier job."""
    stages = _stages(folder) | {stage: list(map(asdict, findings))}
    write_json(folder / FILE, {"format_version": FORMAT_VERSION, "stages": stages})


def stored_findings(folder: Path) -> list[Finding]:
    return [Finding(**each) for findings in _stages(folder).values() for each in findings]


def _stages(folder: Path) -> dict[str, Any]:
    path = folder / FILE
    return read_json(path, FORMAT_VERSION).get("stages", {}) if path.exists() else {}
