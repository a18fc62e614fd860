"""Keeps a run's documents in one memory-mapped file, from which each rank reads only those that it trains on."""

import functools
import json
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

from distill import Dialogue, Document, image_key, log, strip_marks, tally, terms_of, with_terms, without_terms
from distill.checksums import find_damage, save_with_checksum
from distill.data import Lazy
from distill.documents import EarlierTurn, Tally
from distill.drafters import Corpus
from distill.files import writing
from distill.images import KEY_BYTES
from distill.marks import NO_TERMS, Terms, mark_image

CORPUS = "corpus.safetensors"
# Each tensor's type code. The bounds are offsets into the tensor before them. An earlier turn is its shared length, its
# prompt's length, and the start and end of its tail. A document's terms are the start and end of their JSON. Only a
# corpus with dialogues, images or terms has those tensors.
_COLUMNS = {
    "tokens": "i",
    "bounds": "q",
    "tails": "i",
    "earlier": "q",
    "earlier_bounds": "q",
    "image_keys": "B",
    "terms": "B",
    "terms_places": "q",
}


@dataclass(frozen=True)
class _Outline(Dialogue):
    """Has a document's sizes, with ranges in place of its tokens."""

    read: Callable[[], Document] | None = None

    def whole(self) -> Document:
        return self.read() if self.read else self


class KeptDocuments(Lazy[Document]):
    """Reads a run's stored documents from a memory-mapped file, so that the ranks of a node share one copy."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self.key = file.metadata()["corpus"]
            names = file.keys()
            self._columns = {name: file.get_tensor(name).numpy() for name in names}
        self.tally = self._read_tally()

    def __len__(self) -> int:
        return len(self._columns["bounds"]) // 2

    def outline(self, index: int) -> Document:
        """Return a document with the right sizes and ranges for its tokens, which reads none of them."""
        prompt, reply, earlier = self._parts(index, _placeholders)
        return _Outline(prompt, reply, earlier, read=lambda: self.read(index))

    def read(self, index: int) -> Document:
        prompt, reply, earlier = self._parts(index, self._read_tokens)
        if "image_keys" in self._columns:
            key = int.from_bytes(self._columns["image_keys"][index * KEY_BYTES :][:KEY_BYTES])
            prompt = tuple(token if token >= 0 else mark_image(~token, key) for token in prompt)
        if "terms" in self._columns:
            start, end = self._columns["terms_places"][2 * index : 2 * index + 2]
            prompt = with_terms(prompt, _parse_terms(self._columns["terms"][start:end].tobytes()))
        return Dialogue(prompt, reply, earlier) if earlier else Document(prompt, reply)

    def _parts(self, index: int, read: Callable[[str, int, int], Any]) -> tuple[Any, Any, tuple[EarlierTurn, ...]]:
        """Return a document's prompt, reply and earlier turns. `read` gives a range of a column's tokens."""
        start, middle, end = self._columns["bounds"][2 * index : 2 * index + 3].tolist()
        earlier = []
        if "earlier" in self._columns:
            first, last = self._columns["earlier_bounds"][index : index + 2]
            turns = self._columns["earlier"].reshape(-1, 4)[first:last].tolist()
            for shared, prompt_length, tail_start, tail_end in turns:
                earlier.append(EarlierTurn(shared, read("tails", tail_start, tail_end), prompt_length))
        return read("tokens", start, middle), read("tokens", middle, end), tuple(earlier)

    def _read_tokens(self, column: str, start: int, end: int) -> tuple[int, ...]:
        return tuple(self._columns[column][start:end].tolist())

    def _read_tally(self) -> Tally | None:
        """Return the stored counts of the tokens. Without them, `tally` reads every document."""
        if "totals" not in self._columns:
            return None
        tokens, longest, turns = self._columns["totals"].tolist()
        prompts = Counter(dict(self._columns["prompt_counts"].tolist()))
        replies = Counter(dict(self._columns["reply_counts"].tolist()))
        return Tally(prompts=prompts, replies=replies, tokens=tokens, longest=longest, turns=turns)


@functools.lru_cache(maxsize=1024)
def _parse_terms(text: bytes) -> Terms:
    return Terms.from_record(json.loads(text or "{}"))


def _placeholders(column: str, start: int, end: int) -> range:
    return range(end - start)


class _Column:
    """Collects numbers in a temporary file, so that memory does not grow with the corpus."""

    def __init__(self, file: IO[bytes], code: str) -> None:
        self.file = file
        self.code = code
        self.count = 0

    def add(self, values: Iterable[int]) -> None:
        packed = array(self.code, values)
        self.file.write(packed)
        self.count += len(packed)

    def tensor(self) -> Tensor:
        self.file.flush()
        return torch.from_numpy(np.memmap(self.file, self.code, "r+") if self.count else np.zeros(0, self.code))


def keep_corpus(folder: Path, corpus: Corpus) -> None:
    """Store a corpus's documents, with the counts of their tokens, in the run's folder."""
    with ExitStack() as stack, writing(folder / CORPUS):
        columns = {
            name: _Column(stack.enter_context(tempfile.TemporaryFile(dir=folder)), code)
            for name, code in _COLUMNS.items()
        }
        _fill_columns(columns, corpus.documents)
        tensors = {name: column.tensor() for name, column in columns.items()}
        counts = tally(corpus.documents)
        tensors["prompt_counts"] = torch.tensor(sorted(counts.prompts.items()))
        tensors["reply_counts"] = torch.tensor(sorted(counts.replies.items()))
        tensors["totals"] = torch.tensor([counts.tokens, counts.longest, counts.turns])
        save_with_checksum(folder / CORPUS, tensors, {"corpus": corpus.key})


def _fill_columns(columns: dict[str, _Column], documents: Iterable[Document]) -> None:
    """Add the documents to the columns, and drop the columns that no document needs."""
    columns["bounds"].add([0])
    columns["earlier_bounds"].add([0])
    has_images = False
    places = {NO_TERMS: (0, 0)}
    for document in documents:
        if (terms := terms_of(document.prompt)) not in places:
            start = columns["terms"].count
            columns["terms"].add(json.dumps(terms.record()).encode())
            places[terms] = start, columns["terms"].count
        columns["terms_places"].add(places[terms])
        prompt = without_terms(document.prompt)
        key = image_key(prompt)
        if key is not None:  # A mark is too long for an id, so its key is kept apart.
            prompt = tuple(token if token >= 0 else ~strip_marks([token])[0] for token in prompt)
            has_images = True
        columns["image_keys"].add((key or 0).to_bytes(KEY_BYTES))
        for tokens in (prompt, document.reply):
            columns["tokens"].add(tokens)
            columns["bounds"].add([columns["tokens"].count])
        if isinstance(document, Dialogue):
            for turn in document.earlier:
                start = columns["tails"].count
                columns["tails"].add(turn.tail)
                columns["earlier"].add([turn.shared, turn.prompt_length, start, start + len(turn.tail)])
        columns["earlier_bounds"].add([columns["earlier"].count // 4])
    if not columns["terms"].count:
        del columns["terms"], columns["terms_places"]
    if not has_images:
        del columns["image_keys"]
    if not columns["earlier"].count:
        for name in ("tails", "earlier", "earlier_bounds"):
            del columns[name]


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
