"""Reads, writes and locks the folder of a run."""

import json
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from filelock import FileLock, Timeout

from distill import Finding, UserError, redacted, require
from distill.files import FORMAT_VERSION, read_json, remove, remove_leftovers, write_json
from distill.run import ranks
from distill.run.upgrade import Record, upgrade
from distill.targets import Pretrained

CHECKPOINTS = "checkpoints"
SNAPSHOTS = "states"
UNFINISHED_TEST = "unfinished_test"
PROBE = "probe"
UNFINISHED_PROBE = "unfinished_probe"
_DATA_START = b'{\n  "format_version": 1,\n  "read"'
_WRITTEN = (
    *("best", CHECKPOINTS, SNAPSHOTS, "data.json", "metrics.jsonl", "report.json", "report.html"),
    *("samples.jsonl", "selection.json", "prompts.json", "corpus.safetensors", "settings.json"),
    *("budget.json", "findings.json", "plan.json", "engine/server.log", UNFINISHED_TEST),
    *("seconds.json", PROBE, UNFINISHED_PROBE),
)
_OWNERS = {"distill": "a training run", "eval": "a run of `draftsmith eval`", "engine": "a run of `draftsmith engine`"}


def read_stored(path: Path, *, target: Pretrained | None = None, findings: Iterable[Finding] = ()) -> Record:
    """Read a JSON file of a run or a draft in the present format. `upgrade` explains the keywords."""
    return upgrade(path.name, read_json(path, FORMAT_VERSION), path.parent, target=target, findings=findings)


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes the files of one run. Only `locked` involves the other ranks."""

    path: Path

    @property
    def best(self) -> Path:
        return self.path / "best"

    @property
    def checkpoints(self) -> Path:
        return self.path / CHECKPOINTS

    def read(self, name: str, *, target: Pretrained | None = None, findings: Iterable[Finding] = ()) -> Record:
        """Return a JSON file's content in the present format, or {} if it is missing. Raise if it is damaged."""
        path = self.path / name
        return read_stored(path, target=target, findings=findings) if path.exists() else {}

    def write(self, name: str, record: Record) -> None:
        """Write a JSON file atomically, with its format version."""
        write_json(
            self.path / name,
            {"format_version": FORMAT_VERSION} | record,
            verbatim=name == "prompts.json",  # A prompt may well look like a secret.
            is_model=name == "settings.json",  # Whoever uses the draft reads it.
        )

    def settings(self, target: Pretrained | None = None) -> Record:
        """Return settings.json, or {} if no run has begun here. Another program's file of that name is none."""
        record = self.read("settings.json", target=target)
        return record if {"settings", "weights", "config"} <= record.keys() else {}

    def metrics(self) -> list[Record]:
        """Return the whole rows of metrics.jsonl. A node that dies can leave half a line, or zeros."""
        path = self.path / "metrics.jsonl"
        if not path.exists():
            return []
        rows = []
        for line in path.read_text(errors="replace").replace("\0", "\n").splitlines():
            with suppress(ValueError):
                rows.append(json.loads(line))
        return [row for row in rows if isinstance(row, dict) and isinstance(row.get("step"), int)]

    def samples(self) -> list[Record]:
        """Return the rows of samples.jsonl. Raise `ValueError` or `TypeError` if it is damaged."""
        lines = (self.path / "samples.jsonl").read_text().splitlines()
        return [upgrade("samples.jsonl", json.loads(line)) for line in lines]

    def finish_test(self) -> None:
        """Delete what a test has stored prompt by prompt. Call it once the report is written."""
        remove(self.path / UNFINISHED_TEST)

    def keep_findings(self, stage: str, findings: Iterable[Finding]) -> None:
        """Store what a stage has found, in place of what it found in an earlier job."""
        stages = self.read("findings.json").get("stages", {})
        stages[stage] = [asdict(finding) for finding in findings]
        self.write("findings.json", {"stages": stages})

    def findings(self) -> list[Finding]:
        """Return the findings that the stages have stored, in this job or an earlier one."""
        stages = self.read("findings.json").get("stages", {})
        return [Finding(**fields) for findings in stages.values() for fields in findings]

    @contextmanager
    def locked(self, command: str | None = None) -> Iterator[Self]:
        """Create the folder and lock out other jobs. Every rank must call this.

        A `command` that writes a report names itself, and is refused where it would overwrite another's.
        """
        with ExitStack() as held:
            ranks.on_main(lambda: self._claim(command, held))
            fault = f"Rank {ranks.rank()} does not see {self.path}."
            require(self.path.is_dir(), f"{fault} Put run.dir where all nodes share it.")
            yield self

    def _claim(self, command: str | None, held: ExitStack) -> None:
        path = self.path
        require(path.is_dir() or not path.exists(), f"run.dir is {path}, which is a file. Name a folder.")
        if not self._is_run():
            self._require_room()
        path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(path / ".lock").acquire(blocking=False))
        except Timeout:
            raise UserError(f"Another job is running in {path}. Wait for it, or choose another run.dir.") from None
        for folder in (path, self.checkpoints, path / SNAPSHOTS):
            remove_leftovers(folder)
        owner = command and self._owner()
        if owner and owner != command:
            raise UserError(f"{path} belongs to {_OWNERS[owner]}, whose report would be lost. Choose another run.dir.")
        if command == "distill":
            self._hide_stored_secrets()

    def _is_run(self) -> bool:
        """Return whether one of our jobs has written here. A job writes data.json first."""
        with suppress(UserError):
            if {"format_version", "rejected"} <= read_json(self.path / "data.json").keys():
                return True
        with suppress(OSError):  # A damaged data.json is written again.
            start = (self.path / "data.json").read_bytes().rstrip(b"\0")[: len(_DATA_START)]
            if _DATA_START.startswith(start):
                return True
        with suppress(UserError):
            return bool(self.settings())
        return False

    def _require_room(self) -> None:
        """Refuse to overwrite a user's own files."""
        names = list(_WRITTEN)
        if (self.path / ".lock").exists():  # A plan writes no data.json, but leaves these.
            names = [name for name in names if name not in ("plan.json", "engine/server.log")]
        taken = ", ".join(name for name in names if (self.path / name).exists())
        fault = f"{self.path} is not a run folder, and its {taken} would be overwritten."
        require(not taken, f"{fault} Choose another run.dir.")

    def _owner(self) -> str | None:
        """Return the command whose results are here."""
        if (self.path / "settings.json").exists():
            return "distill"
        try:
            report = read_json(self.path / "report.json")
        except UserError:
            return None
        if "per_prompt" in report:
            return "engine"
        return "distill" if "checkpoint" in report else "eval"

    def _hide_stored_secrets(self) -> None:
        """Write settings.json again if it has a secret in it. It is not upgraded, since the run must stay as begun."""
        stored = read_json(self.path / "settings.json") if self.settings() else {}
        if stored != redacted(stored):
            self.write("settings.json", stored)
