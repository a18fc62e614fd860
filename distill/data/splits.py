"""Splits by conversation, mixes sources by weight, and samples evenly across slices. All on indices."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from distill.data.prompts import Entry
from distill.errors import require

_BOILERPLATE = 20


class Parts(NamedTuple):
    training: list[int]
    selection: list[int]
    test: list[int]
    leaked: int  # Rows of a conversation that the separate test prompts also hold.


def split(entries: Sequence[Entry], test: Sequence[Entry] = ()) -> Parts:
    """Hold out conversations of each source; for the test also when `test` replaces them, for a later evaluation.

    The order comes from what the users said alone. So no seed, limit, template or shuffled file moves a training
    prompt into the test, and runs that differ in those share their replies.
    """
    families = _families([*entries, *test])
    taken = set(families[len(entries) :])
    order = sorted(range(len(entries)), key=lambda index: (families[index], entries[index].source, entries[index].key))
    # A family counts towards the source of its first row.
    sizes, places = Counter[int](), dict[int, tuple[int, int]]()
    for index in order:
        if families[index] not in places:
            source = entries[index].source
            places[families[index]] = source, sizes[source]
            sizes[source] += 1
    require(
        max(sizes.values(), default=0) >= 3,
        f"The data holds {len(places)} distinct conversations, and splitting a source takes at least 3. Add prompts.",
    )
    held = {source: min(1000, max(1, n // 20, min(8, n // 5))) if n >= 3 else 0 for source, n in sizes.items()}
    # Those in `test` go only now, so that they move no other conversation across a boundary.
    kept = [index for index in order if families[index] not in taken]
    parts = Parts([], [], [], len(order) - len(kept))
    for index in kept:
        source, place = places[families[index]]
        part = parts.selection if place < held[source] else parts.test if place < 2 * held[source] else parts.training
        part.append(index)
    if parts.training and not parts.selection:  # `test` took them all.
        first = families[parts.training[0]]
        parts.selection.extend(index for index in parts.training if families[index] == first)
        del parts.training[: len(parts.selection)]
    require(parts.training, "Every training prompt is also in eval.path. Unset it to test on a held-out part.")
    return parts


def _families(entries: Sequence[Entry]) -> list[int]:
    """For each row, a name that it shares with all rows that repeat its history.

    An opening that a great many rows continue differently, such as few-shot examples, is no history: like a system
    prompt, it may stand in every split.
    """
    steps = itertools.chain.from_iterable(step for entry in entries for step in itertools.pairwise(entry.history))
    parents, children = np.fromiter(steps, np.uint64).reshape(-1, 2).T
    openings, branches = np.unique(parents[np.unique(children, return_index=True)[1]], return_counts=True)
    common = set(openings[branches > max(_BOILERPLATE, len(entries) // 20)].tolist())
    return [
        entry.history[max((place + 1 for place, part in enumerate(entry.history) if part in common), default=0)]
        for entry in entries
    ]


def evenly(indices: Iterable[int], entries: Sequence[Entry], limit: int | None) -> list[int]:
    """Take turns among the sources, and within each among its categories."""
    slices: defaultdict[int, defaultdict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in indices:
        slices[entries[index].source][entries[index].category].append(index)
    return list(itertools.islice(_in_turn(_in_turn(source.values()) for source in slices.values()), limit))


def _in_turn(groups: Iterable[Iterable[int]]) -> Iterator[int]:
    return (index for turn in itertools.zip_longest(*groups) for index in turn if index is not None)


def mix(
    indices: Sequence[int], entries: Sequence[Entry], weights: Sequence[float | None], limit: int | None
) -> list[int]:
    """With no weights, all rows alike. With weights, sources that run short repeat until the last has been used."""
    if all(weight is None for weight in weights):
        return list(indices[:limit])
    sources = defaultdict(list)
    for index in indices:
        sources[entries[index].source].append(index)
    total = sum(weights[source] or 1 for source in sources)
    shares = {source: (weights[source] or 1) / total for source in sources}
    count = min(limit or math.inf, max(len(rows) / shares[source] for source, rows in sources.items()))
    # The k-th row of a source is due at (k + 1/2) / share, so every prefix is in proportion.
    due = (zip(itertools.count(0.5 / shares[s], 1 / shares[s]), itertools.cycle(rows)) for s, rows in sources.items())
    return [index for _, index in itertools.islice(heapq.merge(*due), round(count))]
