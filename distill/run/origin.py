"""Reads what a saved draft was trained for, and finds the run that it came from."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from distill import write_json
from distill.drafters import LOOKUP, open_draft
from distill.drafters.tables import ORIGIN_FILE
from distill.run.folder import RunFolder, read_stored
from distill.run.upgrade import upgrade
from distill.targets import Pretrained
from distill.targets.partial import PARTIAL, PartialCheckpoint


def record_selection(folder: Path, selection: dict[str, Any]) -> None:
    """Store the selected shape and the calibration with the draft, so that they travel with the draft's folder."""
    shape = {key: selection[key] for key in ("depth", "nodes", "min_confidence")}
    record = {"selected": shape, "lookup_weights": selection["lookup_weights"]}
    write_json(folder / ORIGIN_FILE, (origin_of(str(folder)) or {}) | record, is_model=True)


def origin_of(draft: str, target: Pretrained | None = None) -> dict[str, Any] | None:
    """Return the record of what a draft was trained for, or None for prompt lookup or a draft trained elsewhere.

    Give the `target` to be sure of `stop_tokens` in it.
    """
    path = None if draft == LOOKUP else open_draft(draft)[0].file(ORIGIN_FILE)
    return read_stored(path, target=target) if path else None


def fingerprint_of(draft: str) -> str:
    return draft if draft == LOOKUP else open_draft(draft)[0].fingerprint


def run_report(draft: str, elsewhere: str | None = None) -> tuple[Path | None, dict[str, Any]]:
    """Return the folder and report of the draft's run, or of `elsewhere`, if the report is about these very weights."""
    if draft == LOOKUP or not (elsewhere or Path(draft).expanduser().is_dir()):
        return None, {}
    pretrained = open_draft(draft)[0]
    folder = Path(elsewhere).expanduser() if elsewhere else Path(pretrained.name).expanduser().absolute().parent
    path = folder / "report.json"
    report = read_stored(path) if os.access(path, os.R_OK) else {}  # It is as private as the prompts.
    about = (report.get("draft_identity") or {}).get("fingerprint")
    return (folder, report) if about and about == pretrained.fingerprint else (None, {})


def was_measured_on(report: dict[str, Any], target: Pretrained) -> bool:
    """Return whether a report was measured on this target. A hub id counts by name, to spare downloading it."""
    measured = report["target"]
    is_named = (measured["model"], measured["revision"]) == (full_name(target), target.revision)
    is_remote = not Path(target.name).expanduser().is_dir()
    if measured["fingerprint"].startswith(PARTIAL):
        target = PartialCheckpoint(target.name, target.revision, target.trust_remote_code)
    is_same = (is_named and is_remote) or measured["fingerprint"] == target.fingerprint
    return is_same and has_same_stops(report, target)


def has_same_stops(report: dict[str, Any], target: Pretrained) -> bool:
    """Return whether a report was made with the target's stop tokens."""
    return set(upgrade("report.json", report, target=target)["stop_tokens"]) == target.stop_tokens


def full_name(pretrained: Pretrained) -> str:
    local = Path(pretrained.name).expanduser()
    return str(local.absolute()) if local.is_dir() else pretrained.name


def name_drafts(drafts: Sequence[str]) -> dict[str, str]:
    """Name drafts by the overrides in which their runs differ. One that this does not tell apart gets no name."""
    overrides = {}
    for draft in drafts:
        if draft != LOOKUP:
            run = RunFolder(Path(open_draft(draft)[0].name).expanduser().parent)
            own = run.settings().get("overrides")
            if own is not None:
                overrides[draft] = own

    def is_telling(override: str) -> bool:
        is_shared = all(override in others for others in overrides.values())
        return not is_shared and not override.startswith("run.dir=")

    names = {draft: " ".join(filter(is_telling, own)) for draft, own in overrides.items()}
    uses = Counter(names.values())
    return {draft: name for draft, name in names.items() if name and uses[name] == 1}
