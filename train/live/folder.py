"""Keeps the folder of `draftsmith refresh`: the link to the draft in service, the history, and each cycle's run.

A cycle counts once it is in the history. Until then it is pending, and the next one finishes it or does it again.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock, Timeout

from distill import UserError, atomic, require, write_text
from distill.files import FORMAT_VERSION, remove, remove_leftovers, writing
from distill.run import RunFolder, ranks
from distill.run.folder import CHECKPOINTS, SNAPSHOTS
from train.data.stored_corpus import CORPUS

KEPT = "kept"
PROMOTED = "promoted"
REJECTED = "rejected"
ROLLED_BACK = "rolled_back"
_STATE = "live.json"
_OURS = ("current", "cycles", "history.jsonl", "history.html")


@dataclass
class Cycle:
    """Holds a line of history.jsonl. docs/reference.md explains the fields."""

    cycle: int
    time: str
    setting: str  # A hash of the target, its template and the sampling.
    command: str  # A hash of the overrides.
    new_rows: int
    in_service: int | None  # The cycle whose draft was current when this one began.
    action: str | None = None  # None until the gate has decided.
    reason: str = ""
    drifted: bool = False
    accept_length: float | None = None
    slices: list[dict[str, Any]] = field(default_factory=list)
    new_accept_length: float | None = None
    served_accept_length: float | None = None
    seconds: float = 0.0

    def record(self) -> dict[str, Any]:
        return {"format_version": FORMAT_VERSION} | asdict(self)

    def add_reason(self, text: str) -> None:
        self.reason = f"{self.reason} {text}".strip()


@dataclass(frozen=True)
class LiveFolder:
    """Reads and writes the folder. Only `locked` involves the other ranks."""

    path: Path

    @property
    def current(self) -> Path:
        return self.path / "current"

    @property
    def cycles(self) -> Path:
        return self.path / "cycles"

    @property
    def cache(self) -> Path:
        return self.cycles / "cache"

    def run(self, cycle: int) -> RunFolder:
        return RunFolder(self.cycles / f"{cycle:04}")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Create the folder, and lock out other cycles."""
        with ExitStack() as held:
            ranks.on_main(lambda: self._claim(held))
            yield

    def _claim(self, held: ExitStack) -> None:
        require(self.path.is_dir() or not self.path.exists(), f"live is {self.path}, which is a file. Name a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            held.enter_context(FileLock(self.path / ".refresh.lock").acquire(blocking=False))
        except Timeout:
            raise UserError(f"Another cycle is running in {self.path}. This one has changed nothing.") from None
        remove_leftovers(self.path)
        remove_leftovers(self.cycles)
        if not (self.cycles / _STATE).exists():
            taken = [name for name in _OURS if (self.path / name).is_file() or any((self.path / name).glob("*"))]
            require(not taken, f"{self.path} has its own {', '.join(taken)}. Choose another folder as live.")
            self.keep_pending(None)

    def in_service(self) -> int | None:
        """Return the cycle whose draft is `current`, or None if there is none."""
        if not (self.current.is_symlink() or self.current.exists()):
            return None
        draft = self.current.resolve()
        is_ours = draft.is_dir() and draft.parent.parent == self.cycles.resolve() and draft.parent.name.isdigit()
        fix = "Link it to the best/ of one of them, or delete it to begin with a new draft."
        require(is_ours, f"{self.current} leads to no draft in {self.cycles}. {fix}")
        return int(draft.parent.name)

    def switch(self, cycle: int) -> None:
        """Make a cycle's draft `current`, in one step."""
        link = self.path / ".current"
        with writing(self.current):
            link.unlink(missing_ok=True)
            link.symlink_to(self.run(cycle).best.relative_to(self.path))
            link.replace(self.current)

    def history(self) -> list[Cycle]:
        path = self.path / "history.jsonl"
        lines = path.read_text("utf-8-sig", "replace").splitlines() if path.exists() else []
        try:
            return [_parse_cycle(json.loads(line)) for line in lines if line.strip()]
        except (ValueError, TypeError, AttributeError):
            raise UserError(f"{path} is damaged. Delete its broken lines, and repeat the command.") from None

    def next_number(self) -> int:
        return 1 + max([self.in_service() or 0, *(each.cycle for each in self.history())])

    def append(self, cycle: Cycle) -> None:
        """Finish a cycle. The file is written anew, so that no kill leaves half a line."""
        write_text(
            self.path / "history.jsonl", "".join(json.dumps(each.record()) + "\n" for each in [*self.history(), cycle])
        )

    def pending(self) -> Cycle | None:
        """Return the cycle that was begun and not finished, if any."""
        stored = RunFolder(self.cycles).read(_STATE).get("pending")
        is_open = stored and stored["cycle"] not in (each.cycle for each in self.history())
        return _parse_cycle(stored) if stored and is_open else None

    def keep_pending(self, cycle: Cycle | None) -> None:
        RunFolder(self.cycles).write(_STATE, {"pending": cycle and cycle.record()})

    def first_seen(self, keys: Sequence[str], now: int) -> np.ndarray:
        """Return for each row's key the finished cycle that first took it, or else `now`."""
        known = {}
        with suppress(OSError, ValueError, EOFError):  # Without that file, all rows are new.
            known = dict(np.load(self.cycles / "rows.npy").tolist())
        return np.array([min(now, known.get(_short(key), now)) for key in keys], int)

    def keep_first_seen(self, keys: Sequence[str], cycles: np.ndarray) -> None:
        with atomic(self.cycles / "rows.npy") as scratch, scratch.open("wb") as file:
            np.save(file, np.column_stack([np.array(list(map(_short, keys)), np.int64), cycles]))

    def prune(self, keep: int, cache_gb: float) -> None:
        """Keep the current draft, the `keep` latest others that have served, the last run, and so much of the cache."""
        trained = [each for each in self.history() if each.action != KEPT]
        current = self.in_service()
        served = [each.cycle for each in trained if each.action == PROMOTED and each.cycle != current]
        kept = {current, *served[-keep:], *(each.cycle for each in trained[-1:])}
        for folder in (each for each in self.cycles.iterdir() if re.fullmatch(r"[0-9]{4,}", each.name)):
            parts = [folder / name for name in (CHECKPOINTS, SNAPSHOTS, CORPUS)]
            for path in parts if int(folder.name) in kept else [folder]:
                remove(path)
        self.prune_cache(cache_gb)

    def prune_cache(self, cache_gb: float) -> None:
        """Delete the oldest features, which cost least to make again, and after them the oldest of all else."""
        files = [path for path in self.cache.rglob("*") if path.is_file()]
        files.sort(key=lambda path: (path.match("features-v*/*/*"), -path.stat().st_mtime))
        size = sum(path.stat().st_size for path in files)
        while size > 1e9 * cache_gb:
            size -= files[-1].stat().st_size
            files.pop().unlink()


def _short(key: str) -> int:
    return int(key[:15], 16)


def _parse_cycle(record: dict[str, Any]) -> Cycle:
    require(record.get("format_version", 1) <= FORMAT_VERSION, "A newer Draftsmith wrote this history. Upgrade.")
    return Cycle(**{name: value for name, value in record.items() if name in Cycle.__dataclass_fields__})
