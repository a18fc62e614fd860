"""Stores tensors on disk, and finds them by a content key."""

import functools
import time
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill import log, require
from distill.files import atomic, remove_leftovers
from distill.job import ranks

_SHARD_BYTES = 1 << 30
_OPEN_SHARDS = 8192  # Many ranks leave many small shards. An open one holds a mapping, and no descriptor.
_SHARD_SECONDS = 30  # The most work that a killed job loses.


class Store:
    """Keeps tensors in memory-mapped safetensors shards. Shards appear whole and never change, so jobs share them."""

    def __init__(self, folder: Path, also: str | None = None) -> None:
        """Open the store in `folder`. It also reads the shards in the folder beside it that is named `also`."""
        self.folder = folder
        self._open = functools.lru_cache(maxsize=_OPEN_SHARDS)(_open)
        self._shards: dict[str, Path] = {}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes, self._flushed = 0, time.monotonic()
        self._known: set[Path] = set()
        remove_leftovers(folder, older_than=86400)
        self._adopt({*folder.glob("*.safetensors"), *folder.with_name(also or folder.name).glob("*.safetensors")})

    @property
    def names(self) -> list[str]:
        return sorted(f"{path.parent.name}/{path.name}" for path in self._known)

    def sync(self) -> None:
        """Wait for all ranks, and take up the shards that any of them knows, so that all hold the same."""
        self.flush()
        # By name, since a network file system may list another node's new files only later.
        names = {name for known in ranks.gather(self.names) for name in known}
        paths = {self.folder.parent / name for name in names} - self._known
        shared = all(path.exists() for path in paths)
        require(shared, f"Rank {ranks.rank()} does not see what others wrote. Put cache.dir where all nodes share it.")
        self._adopt(paths)

    def _adopt(self, paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            try:
                keys = self._open(path).keys()
                # Two jobs may have written one key. Whatever the order of reading, the same shard wins.
                self._shards |= {key: min(path, self._shards.get(key, path)) for key in keys}
                self._known.add(path)
            except SafetensorError:
                log.warning("%s is damaged; what it held will be computed again.", path)

    def __contains__(self, key: str) -> bool:
        return key in self._shards or key in self._pending

    def __getitem__(self, key: str) -> Tensor:
        return self._pending[key] if key in self._pending else self._open(self._shards[key]).get_tensor(key)

    def __setitem__(self, key: str, value: Tensor) -> None:
        if ranks.leads_replica():  # The replica's other ranks have the same value.
            self._pending[key] = value
            self._pending_bytes += value.nbytes
            self.flush_if_due()

    def flush_if_due(self) -> None:
        if self._pending_bytes > _SHARD_BYTES or time.monotonic() - self._flushed > _SHARD_SECONDS:
            self.flush()

    def flush(self) -> None:
        if self._pending:
            path = self.folder / f"{uuid.uuid4().hex}.safetensors"
            with atomic(path) as scratch:
                save_file(self._pending, scratch)
            self._shards |= dict.fromkeys(self._pending, path)
            self._known.add(path)
        self._pending, self._pending_bytes, self._flushed = {}, 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
