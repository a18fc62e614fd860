"""Provides lists that live in a temporary file, so that memory does not grow with the data."""

import os
import pickle
import tempfile
import weakref
from array import array
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeVar, overload

from distill.files import writing

T = TypeVar("T")


class Lazy(Sequence[T]):
    """Makes each item when it is asked for. A subclass gives `__len__` and `read`."""

    def read(self, index: int) -> T:
        raise NotImplementedError

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[T]: ...
    def __getitem__(self, index: Any) -> Any:
        chosen = range(len(self))[index]
        return View(self, chosen) if isinstance(index, slice) else self.read(chosen)


class View(Lazy[T]):
    """Shows some items of a sequence, without copying them."""

    def __init__(self, items: Sequence[T], indices: Sequence[int]) -> None:
        self.items = items
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def read(self, index: int) -> T:
        return self.items[self.indices[index]]


class Spool(Lazy[T]):
    """Keeps a list in an unnamed temporary file. It holds only what this job packed, so unpickling is safe."""

    def __init__(self, items: Iterable[T] = ()) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        self._ends = array("q", [0])
        weakref.finalize(self, self._file.raw.close)  # Not the buffer, whose flush would fail again on a full disk.
        for item in items:
            self.append(item)

    @staticmethod
    def pack(item: object) -> bytes:
        return pickle.dumps(item)

    def append(self, item: T) -> None:
        self.append_packed(self.pack(item))

    def append_packed(self, packed: bytes) -> None:
        with _report_full_disk():
            self._ends.append(self._ends[-1] + self._file.write(packed))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def read(self, index: int) -> T:
        with _report_full_disk():
            self._file.flush()
        start, end = self._ends[index : index + 2]
        return pickle.loads(os.pread(self._file.fileno(), end - start, start))


def _report_full_disk() -> AbstractContextManager[None]:
    return writing(Path(tempfile.gettempdir()), "Free some space there, or set TMPDIR to another folder.")
