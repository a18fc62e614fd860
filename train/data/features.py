"""Supplies the target's features for training, from a memory-mapped cache or by computing them online."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conf.schema import FeaturesConfig
from distill import Document, digest, log, require, tally
from distill.files import FORMAT_VERSION
from distill.progress import progress
from distill.run import ranks
from distill.targets import FINAL, Features, Target, stored_form
from train.data.store import Store
from train.data.stored_corpus import KeptDocuments


class FeatureReader(ABC):
    """Declares what a corpus and its feed ask of the target's features, wherever those come from."""

    taps: tuple[int, ...]
    store: Store | None = None  # The cache, if one is in use.

    @abstractmethod
    def __call__(self, documents: Sequence[Document]) -> Features:
        """Return the documents' features, concatenated, in the runtime's precision."""

    def stage(self, documents: Sequence[Document]) -> Callable[[], Features]:
        """Do the work that any thread may do, and return a function that finishes it on the device.

        The features may stay in the precision in which they are stored.
        """
        return lambda: self(documents)

    def complete(self, documents: Sequence[Document]) -> None:  # noqa: B027
        """Cache the features of replies that were written without them."""

    def prefetch(self, step: int, documents: Sequence[Document]) -> None:  # noqa: B027
        """Ask for a step's features ahead of it."""

    def wait(self, step: int) -> str | None:
        """Wait until all ranks have a step's features. If some rank cannot get them, return why."""
        return None


class TargetFeatures(FeatureReader):
    """Computes features with the target, or reads them from a cache. That also holds `spare` taps, for other runs."""

    def __init__(self, target: Target, taps: tuple[int, ...], spare: Sequence[int] = ()) -> None:
        self.target = target
        # The final state is kept anyway.
        self.taps = tuple(sorted({*taps, *spare} - {FINAL}))
        self._wanted = list(map([*self.taps, FINAL].index, (*taps, FINAL)))
        self._cache = target.caches.lend(self)

    def choose_storage(self, settings: FeaturesConfig, root: Path, documents: Iterable[Document | int]) -> None:
        """Decide whether to cache the features. A document that is not written yet is given as its most tokens."""
        if settings.mode == "online":
            return
        exact = [self.target.pretrained.fingerprint, str(self.target.runtime.dtype), self.taps]
        setting = [*exact, f"{self.target.products} products"] if self.target.products else exact
        store = Store(root / f"features-v{FORMAT_VERSION}" / digest(setting), also=digest(exact))
        store.sync()
        needed = self._missing_gb(store, settings, documents)
        root.mkdir(parents=True, exist_ok=True)
        free = min(ranks.gather(shutil.disk_usage(root).free)) / 1e9
        fault = f"The feature cache needs up to {needed:.1f} GB, and {root} has {free:.1f} GB free."
        require(settings.mode == "auto" or needed <= free, f"{fault} Set features.mode=online, or move cache.dir.")
        if is_cached(settings, needed, free):
            self.store = store
        choice = "cached" if self.store else "online"
        log.info("Features: %s (a cache takes up to %.2f GB more; %.0f GB are free).", choice, needed, free)

    def _missing_gb(self, store: Store, settings: FeaturesConfig, documents: Iterable[Document | int]) -> float:
        """Return the size of the features that the cache lacks."""
        token_gb = token_bytes(self.taps, self.target.config.hidden_size) / 1e9
        is_empty = not store.names
        if isinstance(documents, KeptDocuments):
            # Hashing each document for its key is slow, and of no use if the store is empty or far too small.
            least = tally(documents).tokens * token_gb - store.size / 1e9
            if is_empty or (settings.mode == "auto" and least > settings.max_gb):
                return least
        missing = (each for each in documents if isinstance(each, int) or is_empty or each.key not in store)
        return token_gb * sum(each if isinstance(each, int) else each.length for each in missing)

    def complete(self, documents: Sequence[Document]) -> None:
        if self.store is not None:
            self.store.sync()
            missing = [index for index, document in enumerate(documents) if document.key not in self.store]
            with self.store:
                for index in progress("Caching features", ranks.share(missing), delay=2):
                    self.store[documents[index].key] = stored_form(self._compute(documents[index]))
            self.store.sync()

    def __call__(self, documents: Sequence[Document]) -> Features:
        return Features(*(part.to(self.target.runtime.dtype) for part in self.stage(documents)()))

    def stage(self, documents: Sequence[Document]) -> Callable[[], Features]:
        store = self.store
        keys = [] if store is None else [document.key for document in documents]
        if store is None or not all(key in store for key in keys):
            return lambda: self._split(self._online(documents).bfloat16())  # Rounded as the cache would round them.
        parts = [store[key] for key in keys]
        device = self.target.runtime.device
        size = (sum(map(len, parts)), parts[0].shape[1])
        pinned = device.type == "cuda"
        rows = torch.empty(size, dtype=parts[0].dtype, pin_memory=pinned)
        # torch.cat would give this thread OpenMP workers of its own. With more workers than cores, all of them sleep
        # between operations, which nearly halves the speed of training on a CPU.
        np.concatenate([part.view(torch.uint8).numpy() for part in parts], out=rows.view(torch.uint8).numpy())
        return lambda: self._split(rows.to(device, non_blocking=True))

    def _split(self, rows: Tensor) -> Features:
        hidden = self.target.config.hidden_size
        if self._wanted != list(range(len(self.taps) + 1)):
            rows = torch.cat([rows[:, index * hidden : (index + 1) * hidden] for index in self._wanted], 1)
        return Features(*rows.split([rows.shape[1] - hidden, hidden], -1))

    def _online(self, documents: Sequence[Document]) -> Tensor:
        if any(len(document.segments) > 1 for document in documents):
            return torch.cat([torch.cat(self._compute(document), -1) for document in documents])
        return torch.cat(self.target.forward_packed([document.marked_tokens for document in documents], self.taps), -1)

    def _compute(self, document: Document) -> Features:
        return self.target.features_of(self._cache, document, self.taps)


def token_bytes(taps: Iterable[int], hidden_size: int) -> int:
    """Return the room that a token takes in the cache, which holds the taps and the final state."""
    return len({*taps, FINAL}) * hidden_size * torch.bfloat16.itemsize


def is_cached(settings: FeaturesConfig, needed_gb: float, free_gb: float) -> bool:
    """Return whether features are cached. `auto` caches them if they fit `max_gb` and half of the free disk."""
    return settings.mode == "cache" or (settings.mode == "auto" and needed_gb <= min(settings.max_gb, free_gb / 2))
