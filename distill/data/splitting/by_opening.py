"""Groups and samples rows by their opening, for the stored runs that began with such a split and resume on it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from distill.data.prompts import Entry

_BOILERPLATE = 20


def families_by_opening(entries: Sequence[Entry]) -> list[int]:
    """Return an id for each row, which it shares with all rows that open alike, unless very many do."""
    steps = itertools.chain.from_iterable(step for entry in entries for step in itertools.pairwise(entry.history))
    parents, children = np.fromiter(steps, np.uint64).reshape(-1, 2).T
    openings, branches = np.unique(parents[np.unique(children, return_index=True)[1]], return_counts=True)
    common = set(openings[branches > max(_BOILERPLATE, len(entries) // 20)].tolist())
    histories = (entry.history for entry in entries)
    return [each[max((i + 1 for i, part in enumerate(each) if part in common), default=0)] for each in histories]


def sample_evenly(indices: Iterable[int], entries: Sequence[Entry], limit: int | None) -> list[int]:
    """Choose up to `limit` rows, taking turns among the sources, and within each source among its categories."""
    slices: defaultdict[int, defaultdict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in indices:
        slices[entries[index].source][entries[index].category].append(index)
    return list(itertools.islice(_interleave(_interleave(source.values()) for source in slices.values()), limit))


def _interleave(groups: Iterable[Iterable[int]]) -> Iterator[int]:
    return (index for turn in itertools.zip_longest(*groups) for index in turn if index is not None)
