"""Locks a run's folder, and records there the settings and weights that the run began with."""

import json
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from distill import UserError, require
from distill.files import FORMAT_VERSION, read_json, remove_leftovers, write_json
from distill.run import ranks

SETTINGS_FILE = "settings.json"
_FORMAT_VERSION = 1
_DATA_START = b'{\n  "format_version": 1,\n  "read"'
_WRITTEN = (
    *("best", "checkpoints", "states", "data.json", "metrics.jsonl", "report.json", "report.html"),
    *("samples.jsonl", "selection.json", "prompts.json", "corpus.safetensors", SETTINGS_FILE),
    *("budget.json", "findings.json", "plan.json", "engine/server.log"),
)
_OWNERS = {"distill": "a training run", "eval": "a run of `draftsmith eval`", "engine": "a run of `draftsmith engine`"}


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the JSON files of one run."""

    path: Path

    def read(self, name: str) -> dict[str, Any]:
        """Return a file's content as today's code would have written it, or {} if the file is missing."""
        return read_json(self.path / name, FORMAT_VERSION) if (self.path / name).exists() else {}

    def write(self, name: str, record: dict[str, Any]) -> None:
        """Write a file atomically, with its format version."""
        write_json(self.path / name, {"format_version": FORMAT_VERSION} | record)


@contextmanager
def locked(folder: Path, command: str | None = None, data_summary: dict[str, Any] | None = None) -> Iterator[Path]:
    """Create a run folder and lock out other jobs.

    A `command` that writes a report names itself, and is refused where it would overwrite another's. It may give the
    `data_summary` for data.json.
    """
    with ExitStack() as held:
        ranks.on_main(lambda: _claim(folder, held))
        require(folder.is_dir(), f"Rank {ranks.rank()} does not see {folder}. Put run.dir where all nodes share it.")
        if command and (owner := ranks.on_main(lambda: _owner(folder))) not in (None, command):
            raise UserError(
                f"{folder} belongs to {_OWNERS[str(owner)]}, whose report would be lost. Choose another run.dir."
            )
        if data_summary is not None:
            ranks.on_main(lambda: write_json(folder / "data.json", data_summary))
        yield folder


def _owner(folder: Path) -> str | None:
    if (folder / SETTINGS_FILE).exists():
        return "distill"
    with suppress(UserError):
        report = read_json(folder / "report.json")
        return "engine" if "per_prompt" in report else "distill" if "checkpoint" in report else "eval"
    return None


def _claim(folder: Path, held: ExitStack) -> None:
    require(folder.is_dir() or not folder.exists(), f"run.dir is {folder}, which is a file. Name a folder.")
    _require_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / ".lock").acquire(blocking=False))
    except Timeout:
        raise UserError(f"Another job is running in {folder}. Wait for it, or choose another run.dir.") from None
    for part in (".", "checkpoints", "states"):
        remove_leftovers(folder / part)


def _require_ours(folder: Path) -> None:
    """Refuse to overwrite a user's own files. A job writes data.json first, so that marks a run folder."""
    with suppress(UserError):
        if {"format_version", "rejected"} <= read_json(folder / "data.json").keys():
            return
    with suppress(OSError):  # A damaged data.json is written again.
        start = (folder / "data.json").read_bytes().rstrip(b"\0")[: len(_DATA_START)]
        if _DATA_START.startswith(start):
            return
    with suppress(UserError):
        if read_settings(folder):
            return
    was_claimed = (folder / ".lock").exists()  # A plan writes no data.json, but leaves the files of its engine.
    others = (name for name in _WRITTEN if not (was_claimed and name.startswith(("engine/", "plan.json"))))
    taken = ", ".join(name for name in others if (folder / name).exists())
    require(not taken, f"{folder} is not a run folder, and its {taken} would be overwritten. Choose another run.dir.")


def read_settings(folder: Path) -> dict[str, Any]:
    """Return the `settings`, `weights` and `config` that a run began with; empty if no run has begun there."""
    record = read_json(folder / SETTINGS_FILE, _FORMAT_VERSION) if (folder / SETTINGS_FILE).exists() else {}
    return record if {"settings", "weights", "config"} <= record.keys() else {}


def write_settings(folder: Path, settings: dict[str, Any], weights: str, config: dict[str, Any], **more: Any) -> None:
    """Record what a run begins with: the settings that identify it, a hash of the weights, and every key."""
    record = {"format_version": _FORMAT_VERSION, "settings": settings, "weights": weights, "config": config}
    write_json(folder / SETTINGS_FILE, record | more, is_model=True)  # Whoever uses the draft reads it.


def require_same_weights(folder: Path, fingerprint: str) -> None:
    """Refuse to continue a run whose target or starting draft has changed."""
    same = read_settings(folder).get("weights", fingerprint) == fingerprint
    require(same, f"{folder} holds a run on other weights of the target or the starting draft. Choose another run.dir.")


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the whole rows of a metrics.jsonl. A node that dies can leave half a line, or zeros."""
    for line in path.read_text(errors="replace").replace("\0", "\n").splitlines() if path.exists() else ():
        with suppress(ValueError):
            if isinstance(row := json.loads(line), dict) and isinstance(row.get("step"), int):
                yield row
