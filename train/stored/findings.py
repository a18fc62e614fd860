"""HANDOVER: use `RunFolder.keep_findings` and `RunFolder.findings`."""

from collections.abc import Iterable
from pathlib import Path

from distill import Finding
from distill.run import RunFolder


def keep_findings(folder: Path, stage: str, findings: Iterable[Finding]) -> None:  # HANDOVER
    RunFolder(folder).keep_findings(stage, findings)


def stored_findings(folder: Path) -> list[Finding]:  # HANDOVER
    return RunFolder(folder).findings()
