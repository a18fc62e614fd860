"""Divides conversations into training, selection and test prompts, and mixes sources by weight."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from distill import digest, require
from distill.data.conversation import Conversation
from distill.data.prompts import Entry, Reading
from distill.data.readers import Source
from distill.data.spool import View

FORMAT_VERSION = 1
_BOILERPLATE = 20


@dataclass(frozen=True)
class Splits:
    training: Sequence[Conversation] = ()
    selection: Sequence[Conversation] = ()
    test: Sequence[Conversation] = ()
    held_out: frozenset[int] = frozenset()  # Hashes of all prompts for selection and test, whatever their limits.


@dataclass(frozen=True)
class Data:
    splits: Splits
    summary: dict[str, Any]  # The content of data.json.
    key: str = ""  # A hash of the training and selection prompts.


def split_data(
    reading: Reading, sources: Sequence[Source], test: Reading | None, limits: tuple[int | None, int, int | None]
) -> Data:
    """Make three disjoint splits, cut to their `limits`. With `test`, the test prompts come from there."""
    entries, parts = reading.entries, split(reading.entries, test.entries if test else ())
    training = mix(parts.training, entries, [source.weight for source in sources], limits[0])
    selection = evenly(parts.selection, entries, limits[1])
    held_out = View(reading.conversations, parts.selection + parts.test), test.conversations if test else ()
    splits = Splits(
        View(reading.conversations, training),
        list(View(reading.conversations, selection)),
        only_test(test, limits[2]).splits.test if test else _sample(reading, parts.test, limits[2]),
        frozenset(hash(conversation.prompt) for conversation in itertools.chain(*held_out)),
    )
    counts = reading.counts(Counter({"also a test prompt": parts.leaked})) | {"eval": test and test.counts()}
    if len(sources) > 1:
        used, distinct = (Counter(entries[index].source for index in each) for each in (training, set(training)))
        labels = enumerate(source.label for source in sources)
        counts["sources"] = [{"label": label, "training": used[n], "distinct": distinct[n]} for n, label in labels]
    key = digest([[entries[index].key for index in part] for part in (training, selection)])
    return Data(splits, _summary(counts, splits), key)


def only_test(reading: Reading, limit: int | None) -> Data:
    """Take up to `limit` of the prompts as test prompts, and none for training."""
    splits = Splits(test=_sample(reading, range(len(reading.entries)), limit))
    return Data(splits, _summary(reading.counts(), splits))


def _sample(reading: Reading, indices: Sequence[int], limit: int | None) -> list[Conversation]:
    chosen = set(evenly(indices, reading.entries, limit))
    return [reading.conversations[index] for index in indices if index in chosen]


def _summary(counts: dict[str, Any], splits: Splits) -> dict[str, Any]:
    used = {name: len(getattr(splits, name)) for name in ("training", "selection", "test")}
    return {"format_version": FORMAT_VERSION, **counts, "used": used}


class Parts(NamedTuple):
    training: list[int]
    selection: list[int]
    test: list[int]
    leaked: int  # Rows of a conversation that the separate test prompts also hold.


def split(entries: Sequence[Entry], test: Sequence[Entry] = ()) -> Parts:
    """Split rows by conversation, per source. A test part is held out even with `test`, for a later evaluation.

    The order comes from what the users said alone. So no seed, limit, template or shuffled file moves a training
    prompt into the test, and runs that differ in those share their replies.
    """
    families = _conversation_ids([*entries, *test])
    taken = set(families[len(entries) :])
    order = sorted(range(len(entries)), key=lambda index: (families[index], entries[index].source, entries[index].key))
    # A family counts towards the source of its first row.
    sizes, places = Counter[int](), dict[int, tuple[int, int]]()
    for index in order:
        if families[index] not in places:
            source = entries[index].source
            places[families[index]] = source, sizes[source]
            sizes[source] += 1
    fault = f"The data holds {len(places)} distinct conversations, and splitting a source takes at least 3."
    require(max(sizes.values(), default=0) >= 3, f"{fault} Add prompts.")
    held = {source: min(1000, max(1, n // 20, min(8, n // 5))) if n >= 3 else 0 for source, n in sizes.items()}
    # Rows that `test` holds are dropped last, so that they move no other conversation across a boundary.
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


def _conversation_ids(entries: Sequence[Entry]) -> list[int]:
    """Return an id for each row, which it shares with all rows that repeat its history.

    An opening that very many rows continue differently (few-shot examples) is no history, and may be in any split.
    """
    steps = itertools.chain.from_iterable(step for entry in entries for step in itertools.pairwise(entry.history))
    parents, children = np.fromiter(steps, np.uint64).reshape(-1, 2).T
    openings, branches = np.unique(parents[np.unique(children, return_index=True)[1]], return_counts=True)
    common = set(openings[branches > max(_BOILERPLATE, len(entries) // 20)].tolist())
    histories = (entry.history for entry in entries)
    return [each[max((i + 1 for i, part in enumerate(each) if part in common), default=0)] for each in histories]


def evenly(indices: Iterable[int], entries: Sequence[Entry], limit: int | None) -> list[int]:
    """Choose up to `limit` rows, taking turns among the sources, and within each source among its categories."""
    slices: defaultdict[int, defaultdict[str | None, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index in indices:
        slices[entries[index].source][entries[index].category].append(index)
    return list(itertools.islice(_in_turn(_in_turn(source.values()) for source in slices.values()), limit))


def _in_turn(groups: Iterable[Iterable[int]]) -> Iterator[int]:
    return (index for turn in itertools.zip_longest(*groups) for index in turn if index is not None)


def mix(
    indices: Sequence[int], entries: Sequence[Entry], weights: Sequence[float | None], limit: int | None
) -> list[int]:
    """Mix the sources' rows by weight, repeating short sources until all are used. With no weights, keep the order."""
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
