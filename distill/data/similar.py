"""Finds the texts that are near duplicates, or of which one holds the other, in time linear in their words.

It compares runs of three words, and first drops the runs that many texts share. MinHash would be smaller, but it takes
all texts that fill one template for duplicates, and does not see a question inside a longer text.
"""

import re
import unicodedata
import zlib
from array import array
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

Labels = NDArray[np.int64]

COMMON = 20  # What more texts than this share is boilerplate.
_ENDS = 128  # Words compared at each end of a text. Applications put their own text before or after the user's.
_LEAST_SHARED = 3  # Runs, so five words in a row.
_BLOCK = 8192  # Texts whose overlaps are in memory at once.
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, Japanese and Chinese, where each character is a word.
_WORD = re.compile(rf"[^\W{_UNSPACED}]+|[{_UNSPACED}]")
_STAMP = re.compile(r"\d(?:\d{3}-\d\d-\d\dt?|\d?:\d\d(?::\d\d(?:[.,]\d+)?)?(?:z|[+-]\d\d:?\d\d| ?[ap]m\b)?)")
# A request's id: a UUID, or a long word of letters and digits. An image's name is longer still.
_ID = re.compile(
    r"\b(?:[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}|(?=\w*\d\w*\d)(?=\w*[a-z])(?:[0-9a-f]{8,40}|\w{16,48}))\b", re.A
)
# Words. Longer texts that end alike ask one question about different passages.
_ENDING = 8
_WITH_CONTEXT = 24


def words_of(text: str) -> list[str]:
    """Return a text's words, without letter case, punctuation, ids, dates and times of day."""
    folded = unicodedata.normalize("NFKC", text).casefold()
    return _WORD.findall(_STAMP.sub(" ", _ID.sub(" ", folded))) or folded.split()


def sketch_of(words: Sequence[str]) -> bytes:
    """Return what `near_duplicates` needs of a text: a hash of each word near its ends."""
    ends = words if len(words) <= 2 * _ENDS else [*words[:_ENDS], *words[-_ENDS:]]
    return array("I", [zlib.crc32(word.encode(errors="replace")) for word in ends]).tobytes()


def near_duplicates(sketches: Sequence[bytes], shares: Sequence[float]) -> list[Labels]:
    """Label the texts once for each of the `shares`. Two get one label if one has that share of the other's runs.

    At the lowest share, so do long texts with the same rare ending.
    """
    count = len(sketches)
    runs, sizes = _rare_runs(sketches)
    by_run = runs.T.tocsr()
    found = [np.zeros((3, 0))]
    for start in range(0, count, _BLOCK):
        shared = (runs[start : start + _BLOCK] @ by_run).tocoo()
        first = shared.row + start
        share = shared.data / np.minimum(sizes[first], sizes[shared.col])
        is_close = (first < shared.col) & (shared.data >= _LEAST_SHARED) & (share >= min(shares))
        found.append(np.stack([first, shared.col, share])[:, is_close])
    pairs = np.hstack([*found, _alike_endings(sketches, min(shares))])
    labellings = []
    for least in shares:
        labels = components(count, *pairs[:2, pairs[2] >= least].astype(np.int64))
        # A long chain of texts that each resemble the next comes from a template.
        labellings.append(np.where(np.bincount(labels)[labels] > COMMON, count + np.arange(count), labels))
    return labellings


def _alike_endings(sketches: Sequence[bytes], share: float) -> NDArray[np.float64]:
    """Return [3, pairs]: two texts that end in the same words as only a few do, and `share`."""
    size = array("I").itemsize
    endings = defaultdict[bytes, list[int]](list)
    for index, sketch in enumerate(sketches):
        if len(sketch) >= _WITH_CONTEXT * size:
            endings[sketch[-_ENDING * size :]].append(index)
    most = _most_sharing(sketches)
    pairs = [(own[0], other, share) for own in endings.values() if len(own) <= most for other in own[1:]]
    return np.array(pairs).reshape(-1, 3).T


def _most_sharing(sketches: Sequence[bytes]) -> int:
    """Return how many texts may share words that are no boilerplate."""
    return min(COMMON, max(3, sum(map(bool, sketches)) // 4))


def components(count: int, first: Labels, second: Labels) -> Labels:
    """Label `count` items, so that those connected by the pairs of `first` and `second` share a label."""
    graph = sparse.coo_array((np.ones(len(first), bool), (first, second)), (count, count))
    return connected_components(graph, directed=False)[1].astype(np.int64)


def _rare_runs(sketches: Sequence[bytes]) -> tuple[sparse.csr_array, Labels]:
    """Return [texts, runs], marking the runs that a few texts share, and each text's number of rare runs."""
    count = len(sketches)
    keys = np.concatenate([_runs(sketches[start : start + _BLOCK], start) for start in range(0, count, _BLOCK)])
    keys.sort()
    keys = keys[np.diff(keys, prepend=~keys[:1]) != 0]
    texts = keys.astype(np.uint32)
    keys >>= np.uint64(32)
    spans = np.diff(np.flatnonzero(np.r_[True, keys[1:] != keys[:-1], True])) if len(keys) else np.zeros(0, int)
    is_rare = spans <= _most_sharing(sketches)
    is_shared = is_rare & (spans > 1)
    sizes = np.bincount(texts[np.repeat(is_rare, spans)], minlength=count)
    rows = texts[np.repeat(is_shared, spans)].astype(np.int64)
    ends = np.r_[0, spans[is_shared].cumsum()]
    return sparse.csc_array((np.ones(len(rows), np.int32), rows, ends), (count, len(ends) - 1)).tocsr(), sizes


def _runs(sketches: Sequence[bytes], first: int) -> NDArray[np.uint64]:
    """Return a number for each run of three words: its hash in the upper half, and its text's index in the lower."""
    words = np.frombuffer(b"".join(sketches), np.uint32)
    lengths = [len(sketch) // words.itemsize for sketch in sketches]
    texts = np.repeat(np.arange(first, first + len(sketches), dtype=np.uint64), lengths)
    hashes = words[:-2] * np.uint32(0x9E3779B1) + words[1:-1] * np.uint32(0x85EBCA77) + words[2:]
    return (hashes.astype(np.uint64) << np.uint64(32) | texts[2:])[texts[:-2] == texts[2:]]
