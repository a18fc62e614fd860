"""Supplies the target's features for training, from a memory-mapped cache or by computing them online."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from conf.schema import FeaturesConfig
from distill import Document, digest, log, require, tally
from distill.data import batches
from distill.files import FORMAT_VERSION
from distill.prefixes import Cuts, find_prefixes
from distill.progress import progress
from distill.run import ranks
from distill.samples import LEAST_PREFIX
from distill.targets import FINAL, Features, Target, stored_form
from distill.targets.warm import WarmPrefixes
from train.data.shared_rows import get_rows, has_rows, put_rows
from train.data.store import Store
from train.data.stored_corpus import KeptDocuments

_LEAST_ONLINE_PREFIX = 1024  # On a GPU, where each of those documents then takes a pass of its own.
_BLOCK = 16384  # Documents among which prefixes are sought at once, if they have no more than a thousand tokens each.


class FeatureReader(ABC):
    """Declares what a corpus and its feed ask of the target's features, wherever those come from."""

    taps: tuple[int, ...]
    store: Store | None = None  # The cache, if one is in use.

    @property
    def least_prefix(self) -> int:
        """Return the fewest tokens that documents must share for a bundle of them to save time."""
        return LEAST_PREFIX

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

    @property
    def least_prefix(self) -> int:
        is_packed = self.store is None and self.target.runtime.device.type != "cpu"
        return _LEAST_ONLINE_PREFIX if is_packed else LEAST_PREFIX

    def choose_storage(
        self, settings: FeaturesConfig, root: Path, documents: Iterable[Document | int], *, prefix: int = 0
    ) -> None:
        """Decide whether to cache the features, of which a typical document shares the first `prefix` tokens.

        A document that is not written yet is given as its most tokens.
        """
        if settings.mode == "online":
            return
        exact = [self.target.pretrained.fingerprint, str(self.target.runtime.dtype), self.taps]
        setting = [*exact, f"{self.target.products} products"] if self.target.products else exact
        store = Store(root / f"features-v{FORMAT_VERSION}" / digest(setting), also=digest(exact))
        store.sync()
        needed = self._missing_gb(store, settings, documents, prefix=prefix)
        root.mkdir(parents=True, exist_ok=True)
        free = min(ranks.gather(shutil.disk_usage(root).free)) / 1e9
        fault = f"The feature cache needs up to {needed:.1f} GB, and {root} has {free:.1f} GB free."
        require(settings.mode == "auto" or needed <= free, f"{fault} Set features.mode=online, or move cache.dir.")
        if is_cached(settings, needed, free):
            self.store = store
        choice = "cached" if self.store else "online"
        log.info("Features: %s (a cache takes up to %.2f GB more; %.0f GB are free).", choice, needed, free)

    def _missing_gb(
        self, store: Store, settings: FeaturesConfig, documents: Iterable[Document | int], *, prefix: int
    ) -> float:
        """Return the size of the features that the cache lacks."""
        token_gb = token_bytes(self.taps, self.target.config.hidden_size) / 1e9
        is_empty = not store.names
        if isinstance(documents, KeptDocuments):
            # Hashing each document for its key is slow, and of no use if the store is empty or far too small.
            least = (tally(documents).tokens - prefix * (len(documents) - 1)) * token_gb - store.size / 1e9
            if is_empty or (settings.mode == "auto" and least > settings.max_gb):
                return least
        missing = (each for each in documents if isinstance(each, int) or is_empty or not has_rows(store, each))
        lengths = [length for each in missing if (length := each if isinstance(each, int) else each.length)]
        return token_gb * max(0, sum(lengths) - prefix * max(0, len(lengths) - 1))

    def complete(self, documents: Sequence[Document]) -> None:
        store = self.store
        if store is None:
            return
        store.sync()
        missing = ranks.share([index for index, document in enumerate(documents) if not has_rows(store, document)])
        own = _by_prefix(documents[index] for index in missing)
        prefixes = WarmPrefixes(self.target)
        with store:
            for document, cuts in progress("Caching features", own, total=len(missing), delay=2):
                put_rows(
                    store, document, stored_form(prefixes.features_of(self._cache, document, self.taps, cuts)), cuts
                )
        store.sync()

    def __call__(self, documents: Sequence[Document]) -> Features:
        return Features(*(part.to(self.target.runtime.dtype) for part in self.stage(documents)()))

    def stage(self, documents: Sequence[Document]) -> Callable[[], Features]:
        store = self.store
        found = [] if store is None else [get_rows(store, rows) for each in documents for rows in each.sources]
        if not found or not all(found):
            return lambda: self._split(self._online(documents).bfloat16())  # Rounded as the cache would round them.
        parts = [part for own in found for part in own or ()]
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


def _by_prefix(documents: Iterable[Document]) -> Iterator[tuple[Document, Cuts]]:
    """Yield each document with its cuts. Within a block, those with the same prefix follow each other."""
    for block in batches(documents, _BLOCK, 1024 * _BLOCK, size=lambda each: each.length):
        cuts = find_prefixes([each.prompt for each in block])
        yield from sorted(zip(block, cuts, strict=True), key=lambda each: each[0].prompt[: max(each[1], default=0)])


def token_bytes(taps: Iterable[int], hidden_size: int) -> int:
    """Return the room that a token takes in the cache, which holds the taps and the final state."""
    return len({*taps, FINAL}) * hidden_size * torch.bfloat16.itemsize


def is_cached(settings: FeaturesConfig, needed_gb: float, free_gb: float) -> bool:
    """Return whether features are cached. `auto` caches them if they fit `max_gb` and half of the free disk."""
    return settings.mode == "cache" or (settings.mode == "auto" and needed_gb <= min(settings.max_gb, free_gb / 2))
