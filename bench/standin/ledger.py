"""Keeps the stand-in's state: what it has counted, and the graph that it is recording."""

import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from types import FrameType
from typing import Any, NoReturn

_ROOT = f"{Path(__file__).parents[2]}/"
_NOT_CALLERS = f"{Path(__file__).parent}/", f"{_ROOT}.venv/"


@dataclass
class Ledger:
    # launches: operators sent from Python. waits: times that the host waited for the device. captures, replays: of
    # graphs. graphed: operators in the replayed graphs.
    counts: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)  # By "what file:line".
    errors: Counter[str] = field(default_factory=Counter)  # Likewise, even those that the caller swallows.
    observers: list[Callable[[Any, Any, Any], None]] = field(default_factory=list)  # Take operator, arguments, result.
    graph: list[Any] | None = None  # The one that is being recorded.
    warns_of_waits: int = 0  # torch's "sync debug mode".

    def fail(self, message: str) -> NoReturn:
        self.errors[f"{message} {_caller()}"] += 1
        raise RuntimeError(message)

    def wait(self, what: str) -> None:
        if self.graph is not None:
            self.fail(f"CUDA error: operation not permitted when stream is capturing ({what})")
        self.counts["waits"] += 1
        self.waits[f"{what} {_caller()}"] += 1
        if self.warns_of_waits:
            warnings.warn("called a synchronizing CUDA operation", stacklevel=2)

    @contextmanager
    def counting(self) -> Iterator[Counter[str]]:
        """Give a counter that holds, once the block has ended, what the block added to `counts`."""
        before = self.counts.copy()
        added = Counter[str]()
        yield added
        added.update(self.counts - before)


def _caller() -> str:
    """Return the innermost line of the project's own code on the stack."""
    frame: FrameType | None = sys._getframe()
    while frame:
        name = frame.f_code.co_filename
        if name.startswith(_ROOT) and not name.startswith(_NOT_CALLERS):
            return f"{name.removeprefix(_ROOT)}:{frame.f_lineno}"
        frame = frame.f_back
    return "?"


LEDGER = Ledger()
