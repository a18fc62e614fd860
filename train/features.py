"""Target features for training: from a memory-mapped cache, or computed online."""

import logging
import shutil
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from distill.batch import Document
from distill.errors import require
from distill.files import digest
from distill.generation import stored_form
from distill.progress import progress
from distill.target import Features, Target
from train.store import Store

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


class FeatureSource:
    """Online until `choose_storage` gives it a cache. That also holds the `spare` taps, for other runs to share."""

    def __init__(self, target: Target, taps: tuple[int, ...], spare: Sequence[int] = ()) -> None:
        self.target, self.taps = target, tuple(sorted({*taps, *spare}))
        self._wanted = [*map(self.taps.index, taps), len(self.taps)]
        self.store: Store | None = None
        self._cache = target.caches.lend(self)

    def choose_storage(self, mode: str, root: Path, max_gb: float, documents: Iterable[Document | int]) -> None:
        """`auto` caches when what is still to be written fits both `max_gb` and half of the free disk.

        A document that is not written yet is given as the most tokens that it can have.
        """
        if mode == "online":
            return
        setting = [self.target.source.fingerprint, str(self.target.runtime.dtype), self.taps]
        store = Store(root / f"features-v{FORMAT_VERSION}" / digest(setting))
        tokens = sum(d if isinstance(d, int) else 0 if d.key in store else len(d.tokens) for d in documents)
        needed = tokens * (len(self.taps) + 1) * self.target.config.hidden_size * torch.bfloat16.itemsize / 1e9
        root.mkdir(parents=True, exist_ok=True)
        free = shutil.disk_usage(root).free / 1e9
        require(
            mode == "auto" or needed <= free,
            f"The feature cache needs up to {needed:.1f} GB, and {root} has {free:.1f} GB free. "
            "Set features.mode=online, or move cache.dir.",
        )
        if mode == "cache" or needed <= min(max_gb, free / 2):
            self.store = store
        choice = "cached" if self.store else "online"
        log.info("Features: %s (a cache takes up to %.2f GB more; %.0f GB are free).", choice, needed, free)

    def complete(self, documents: Sequence[Document]) -> None:
        """Cache the features of replies that were written without them."""
        if self.store is not None:
            with self.store:
                for document in progress("Caching features", documents, delay=2):
                    if document.key not in self.store:
                        self.store[document.key] = stored_form(self._compute(document))

    def __call__(self, documents: Sequence[Document]) -> Features:
        """The documents' features end to end, in the runtime's precision."""
        rows, hidden = torch.cat([self._rows(document) for document in documents]), self.target.config.hidden_size
        if len(self._wanted) <= len(self.taps):
            rows = rows.unflatten(-1, (-1, hidden))[:, self._wanted].flatten(1)
        return Features(*rows.to(self.target.runtime.dtype).split([rows.shape[1] - hidden, hidden], -1))

    def _rows(self, document: Document) -> Tensor:
        if self.store is not None and (key := document.key) in self.store:
            return self.store[key].to(self.target.runtime.device)
        return torch.cat(self._compute(document), -1).bfloat16()  # As if stored, so that the mode matters little.

    def _compute(self, document: Document) -> Features:
        tokens = torch.tensor([document.tokens], device=self.target.runtime.device)
        taps, final = self.target.read(self._cache, tokens, [0], self.taps)
        return Features(taps[0], final[0])
