"""Keeps a run's documents in one memory-mapped file, from which each rank reads only those that it trains on."""

import tempfile
from array import array
from collections import Counter
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import IO, Any

import numpy as np
import torch
from safetensors import safe_open
from torch import Tensor

from distill import Dialogue, Document, image_key, log, tally, unmarked
from distill.checksums import find_damage, save_with_checksum
from distill.data import Lazy
from distill.documents import EarlierTurn, Tally, marked
from distill.drafters import Corpus
from distill.files import writing
from distill.images import KEY_BYTES

CORPUS = "corpus.safetensors"
# Each tensor's type code. The bounds are offsets into the tensor before them. An earlier turn is its shared length, its
# prompt's length, and the start and end of its tail. Only a corpus with dialogues or images has those tensors.
_COLUMNS = {"tokens": "i", "bounds": "q", "tails": "i", "earlier": "q", "earlier_bounds": "q", "image_keys": "B"}


@dataclass(frozen=True)
class _Outline(Dialogue):
    read: Callable[[], Document] | None = None

    def whole(self) -> Document:
        return self.read() if self.read else self


class KeptDocuments(Lazy[Document]):
    """Reads a run's stored documents from a memory-mapped file, so that the ranks of a node share one copy."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self.key = file.metadata()["corpus"]
            names = file.keys()
            self._columns = columns = {name: file.get_tensor(name).numpy() for name in names}
        self.tally = None  # The first release stored none.
        if "totals" in columns:
            counts = (Counter(dict(columns[name].tolist())) for name in ("prompt_counts", "reply_counts"))
            self.tally = Tally(next(counts), next(counts), *columns["totals"].tolist())

    def __len__(self) -> int:
        return len(self._columns["bounds"]) // 2

    def outline(self, index: int) -> Document:
        """Return a document with the right sizes and ranges for its tokens, which reads none of them."""
        return _Outline(*self._parts(index, lambda _, start, end: range(end - start)), lambda: self._get(index))

    def _get(self, index: int) -> Document:
        prompt, reply, earlier = self._parts(index, lambda name, a, b: tuple(self._columns[name][a:b].tolist()))
        if "image_keys" in self._columns:
            key = int.from_bytes(self._columns["image_keys"][index * KEY_BYTES :][:KEY_BYTES])
            prompt = tuple(token if token >= 0 else marked(~token, key) for token in prompt)
        return Dialogue(prompt, reply, earlier) if earlier else Document(prompt, reply)

    def _parts(self, index: int, read: Callable[[str, int, int], Any]) -> tuple[Any, Any, tuple[EarlierTurn, ...]]:
        columns = self._columns
        rows = []
        start, middle, end = columns["bounds"][2 * index : 2 * index + 3].tolist()
        if "earlier" in columns:
            rows = columns["earlier"].reshape(-1, 4)[slice(*columns["earlier_bounds"][index : index + 2])].tolist()
        earlier = tuple(EarlierTurn(shared, read("tails", a, b), prompt) for shared, prompt, a, b in rows)
        return read("tokens", start, middle), read("tokens", middle, end), earlier


class _Column:
    """Collects numbers in a temporary file, so that memory does not grow with the corpus."""

    def __init__(self, file: IO[bytes], code: str) -> None:
        self.file = file
        self.code = code
        self.count = 0

    def add(self, values: Iterable[int]) -> int:
        """Append values, and return how many there are in all."""
        self.file.write(packed := array(self.code, values))
        self.count += len(packed)
        return self.count

    def tensor(self) -> Tensor:
        self.file.flush()
        return torch.from_numpy(np.memmap(self.file, self.code, "r+") if self.count else np.zeros(0, self.code))


def keep_corpus(folder: Path, corpus: Corpus) -> None:
    with ExitStack() as stack, writing(folder / CORPUS):
        columns = {n: _Column(stack.enter_context(tempfile.TemporaryFile(dir=folder)), c) for n, c in _COLUMNS.items()}
        tokens, bounds, tails, earlier, earlier_bounds, keys = columns.values()
        bounds.add([0])
        earlier_bounds.add([0])
        has_images = False
        for document in corpus.documents:
            prompt = document.prompt
            key = image_key(document.prompt)
            if key is not None:  # A mark is too long for an id, so its key is kept apart.
                prompt = tuple(token if token >= 0 else ~unmarked([token])[0] for token in prompt)
                has_images = True
            keys.add((key or 0).to_bytes(KEY_BYTES))
            bounds.add([tokens.add(prompt), tokens.add(document.reply)])
            for turn in getattr(document, "earlier", ()):
                earlier.add([turn.shared, turn.prompt_length, tails.count, tails.add(turn.tail)])
            earlier_bounds.add([earlier.count // 4])
        unused = ["image_keys"] * (not has_images) + ["tails", "earlier", "earlier_bounds"] * (not earlier.count)
        tensors = {name: column.tensor() for name, column in columns.items() if name not in unused}
        counts = tally(corpus.documents)
        tensors |= {"prompt_counts": torch.tensor(sorted(counts.prompts.items())), "totals": torch.tensor(counts[2:])}
        tensors["reply_counts"] = torch.tensor(sorted(counts.replies.items()))
        save_with_checksum(folder / CORPUS, tensors, {"corpus": corpus.key})


def use_stored_documents(folder: Path, corpus: Corpus) -> Corpus:
    """Return a corpus that has just been stored, with its documents in the stored file."""
    if isinstance(corpus.documents, KeptDocuments) or not (folder / CORPUS).exists():
        return corpus
    kept = KeptDocuments(folder / CORPUS)
    return replace(corpus, documents=kept, known_key=kept.key) if kept.key == corpus.key else corpus


def stored_corpus(folder: Path) -> Path | None:
    """Return the path of the run's stored documents, unless they are missing or damaged."""
    path = folder / CORPUS
    if not path.exists():
        return None
    reason = find_damage(path, needs_checksum=True)
    if reason:
        log.warning("Warning: %s is damaged (%s). It is made again from the reply cache.", path, reason)
        return None
    return path


mapped = use_stored_documents  # HANDOVER
