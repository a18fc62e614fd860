"""Stores tensors on disk, and finds them by a content key.

The files are safetensors shards and not Arrow: they hold bf16, and need no lock between jobs.
"""

import functools
import os
import time
import uuid
from collections.abc import Iterable
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Self

from safetensors import safe_open
from torch import Tensor

from distill import digest, log, require
from distill.checksums import find_damage, has_checksum, save_with_checksum
from distill.files import remove_leftovers, user_cache
from distill.progress import progress
from distill.run import ranks

_SHARD_BYTES = 1 << 30
_OPEN_SHARDS = 8192  # Many ranks leave many small shards. An open one holds a mapping, and no descriptor.
_SHARD_SECONDS = 30  # The most work that a killed job loses.
_ZEROED_BYTES = 32  # What a crash leaves. No reply or feature ends so, which exposes a shard that has no checksum.
_TRUSTED_SECONDS = 86400  # For so long after a check, a shard that nothing has touched is not read through again.
_SETTLED_SECONDS = 2  # A file's times may not tell a change from another as close before it.


class Store:
    """Keeps tensors in memory-mapped safetensors shards. Shards appear whole and never change, so jobs share them."""

    def __init__(self, folder: Path, also: str | None = None) -> None:
        """Open the store in `folder`. It also reads the shards in the folder beside it that is named `also`."""
        self.folder = folder
        self._open = functools.lru_cache(maxsize=_OPEN_SHARDS)(functools.partial(safe_open, framework="pt"))
        self._shards: dict[str, Path] = {}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes = 0
        self._flushed = time.monotonic()
        self._known: set[Path] = set()
        remove_leftovers(folder, older_than=86400)
        found = {*folder.glob("*.safetensors"), *folder.with_name(also or folder.name).glob("*.safetensors")}
        self._unchecked = sorted(map(_shard_name, found))  # Several ranks share the checking, in `sync`.
        if ranks.count() == 1:
            self._check()

    @property
    def names(self) -> list[str]:
        return sorted(map(_shard_name, self._known))

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for path in self._known)

    def sync(self) -> None:
        """Wait for all ranks, and take up the shards that any of them knows, so that all hold the same."""
        self.flush()
        self._check()
        # By name, since a network file system may list another node's new files only later.
        names = {name for known in ranks.gather(self.names) for name in known}
        paths = {self.folder.parent / name for name in names} - self._known
        shared = all(path.exists() for path in paths)
        require(shared, f"Rank {ranks.rank()} does not see what others wrote. Put cache.dir where all nodes share it.")
        self._adopt(paths)

    def _check(self) -> None:
        """Read this rank's share of the shards that earlier jobs wrote, and take up those that are whole."""
        names = sorted({name for own in ranks.gather(self._unchecked) for name in own})
        self._unchecked = []
        paths = [self.folder.parent / name for name in names[ranks.rank() :: ranks.count()]]
        self._adopt(filter(_check_or_set_aside, progress("Checking the cache", paths, delay=5)))

    def _adopt(self, paths: Iterable[Path]) -> None:
        for path in sorted(paths):
            # Two jobs may have written one key. Whatever the order of reading, the same shard wins.
            keys = self._open(path).keys()
            self._shards |= {key: min(path, self._shards.get(key, path), key=self._precedence) for key in keys}
            self._known.add(path)

    def _precedence(self, path: Path) -> tuple[bool, Path]:
        return path.parent != self.folder, path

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
            save_with_checksum(path, self._pending, {})
            self._shards |= dict.fromkeys(self._pending, path)
            self._known.add(path)
        self._pending = {}
        self._pending_bytes = 0
        self._flushed = time.monotonic()

    def set_aside(self) -> None:
        """Rename all shards, so that no later job takes up what they hold."""
        if not ranks.is_main():
            return
        for path in self._known:
            with suppress(OSError):
                path.replace(path.with_suffix(".damaged"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


def _shard_name(path: Path) -> str:
    return f"{path.parent.name}/{path.name}"


def _check_or_set_aside(path: Path) -> bool:
    """Return whether a shard is whole. A damaged one is renamed, so that it is reported only once."""
    if not os.access(path, os.R_OK):  # Another job has set it aside, or another user keeps it private.
        return False
    receipt = _receipt(path)
    if receipt and _is_recent(receipt):
        return True
    reason = find_damage(path)
    if not reason and not has_checksum(path):
        with path.open("rb") as file:
            file.seek(-_ZEROED_BYTES, os.SEEK_END)
            reason = None if any(file.read()) else "it ends in zeros"
    if reason:
        log.error("Warning: %s is damaged (%s); what it held will be computed again.", path, reason)  # On any rank.
        with suppress(OSError):
            path.replace(path.with_suffix(".damaged"))
    elif receipt:
        with suppress(OSError):
            receipt.parent.mkdir(parents=True, exist_ok=True)
            receipt.touch()
    return not reason


def _receipt(shard: Path) -> Path | None:
    """Return the empty file that notes a check of the shard as it is now, or None if that has only just changed."""
    with suppress(OSError):
        status = shard.stat()
        if datetime.now().timestamp() - status.st_ctime > _SETTLED_SECONDS:
            return user_cache() / "checked" / digest([shard.name, status.st_ino, status.st_size, status.st_ctime_ns])
    return None


def _is_recent(receipt: Path) -> bool:
    with suppress(OSError):
        return datetime.now().timestamp() - receipt.stat().st_mtime < _TRUSTED_SECONDS
    return False
