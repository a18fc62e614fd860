"""Tensors on disk, found by a content key."""

import functools
import logging
import time
import uuid
from pathlib import Path
from typing import Any, Self

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.files import atomic

log = logging.getLogger(__name__)

_SHARD_BYTES = 1 << 30
_SHARD_SECONDS = 30  # The most work that a killed job loses.


class Store:
    """A folder of memory-mapped safetensors shards. They appear whole and never change, so jobs can share it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._open = functools.lru_cache(maxsize=512)(_open)
        self._shards: dict[str, Path] = {}
        self._pending: dict[str, Tensor] = {}
        self._pending_bytes, self._flushed = 0, time.monotonic()
        for path in sorted(folder.glob("*.safetensors")):
            try:
                self._shards |= dict.fromkeys(self._open(path).keys(), path)
            except SafetensorError:
                log.warning("%s is damaged; what it held will be computed again.", path)

    def __contains__(self, key: str) -> bool:
        return key in self._shards or key in self._pending

    def __getitem__(self, key: str) -> Tensor:
        return self._pending[key] if key in self._pending else self._open(self._shards[key]).get_tensor(key)

    def __setitem__(self, key: str, value: Tensor) -> None:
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
        self._pending, self._pending_bytes, self._flushed = {}, 0, time.monotonic()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.flush()


def _open(path: Path) -> Any:
    return safe_open(path, "pt")
