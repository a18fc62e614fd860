"""Divides conversations into training, selection and test prompts, and mixes sources by weight."""

import heapq
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple

from distill import Finding, digest, require, without_terms
from distill.data.conversation import Conversation
from distill.data.linking import Linker, in_giant_conversation
from distill.data.prompts import Entry, Reading
from distill.data.splitting.by_opening import families_by_opening, sample_evenly
from distill.data.splitting.held_out import HeldOutRow, Slice, sample_held_out
from distill.data.spool import View
from distill.files import FORMAT_VERSION
from distill.findings import distinct
from distill.prefixes import longest_prefixes

_LOG_LIKE = 1.1  # Requests per conversation.
_COMPARED = 1024  # About so many rows show the prefixes. An engine would not keep a rarer one either.

IsSeen = Callable[[Conversation], bool]  # Says whether a draft under test has trained on a prompt.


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

    def summary_with(self, findings: Iterable[Finding]) -> dict[str, Any]:
        """Return the content of data.json, with what is known before anything runs."""
        return self.summary | {"findings": list(map(asdict, distinct(findings)))}


class Limits(NamedTuple):
    training: int | None = None
    selection: int | None = None
    test: int | None = None


class Parts(NamedTuple):
    training: list[int]
    selection: list[int]
    test: list[int]
    leaked: int  # Rows of a conversation that the separate test prompts also hold.


def split_data(
    reading: Reading,
    test: Reading | None,
    limits: Limits,
    *,
    is_seen: IsSeen | None = None,
    by_opening: bool = False,
) -> Data:
    """Make three disjoint splits, cut to their `limits`. With `test`, the test prompts come from there.

    `test` must have been read before `reading`, into the same linker. `by_opening` groups and samples rows as the
    runs did that stored no `given` in settings.json, since they resume on those prompts.
    """
    entries = reading.entries
    tested_rows = test.entries if test else []
    both = [*tested_rows, *entries]
    groups = conversation_ids(both, reading.linker)
    families = families_by_opening(both) if by_opening else groups
    own = Pool(reading, groups[len(tested_rows) :])
    giants = [] if by_opening else list(itertools.compress(own.groups, in_giant_conversation(own.groups)))
    parts = split(entries, families[len(tested_rows) :], taken=families[: len(tested_rows)], trained=giants)
    training = mix(parts.training, entries, weights=reading.weights, limit=limits.training)
    selection = own.sample(parts.selection, limits.selection)
    if by_opening:
        selection = dict.fromkeys(sample_evenly(parts.selection, entries, limits.selection), 1.0)
    pool = Pool(test, groups[: len(tested_rows)]) if test else own
    tested, seen = pool.test(pool.all_rows() if test else parts.test, limits.test, is_seen)
    held_out = [View(reading.conversations, parts.selection + parts.test), test.conversations if test else ()]
    splits = Splits(
        training=View(reading.conversations, training),
        selection=own.conversations(selection),
        test=pool.conversations(tested),
        held_out=frozenset(hash(without_terms(each.prompt)) for each in itertools.chain(*held_out)),
    )
    counts = reading.counts(Counter({"also a test prompt": parts.leaked})) | {"eval": test and test.counts()}
    counts |= {"conversations": len(set(own.groups)), "trained_on": seen, "in_giant_conversations": len(giants)}
    if len(reading.sources) > 1:
        counts["sources"] = _source_counts(reading, training)
    key = digest([[entries[index].key for index in part] for part in (training, selection)])
    return Data(splits, summarise(counts, splits), key)


def only_test(reading: Reading, limits: Limits, is_seen: IsSeen | None = None) -> Data:
    """Take test prompts, and none for training. With a limit for selection, take those from other conversations."""
    pool = Pool(reading, conversation_ids(reading.entries, reading.linker))
    rows = pool.all_rows()
    tested, seen = pool.test(rows, limits.test, is_seen)
    taken = {pool.groups[index] for index in tested}
    rest = [index for index in rows if pool.groups[index] not in taken] if limits.selection else []
    splits = Splits(selection=pool.conversations(pool.sample(rest, limits.selection)), test=pool.conversations(tested))
    counts = reading.counts() | {"conversations": len(set(pool.groups)), "trained_on": seen}
    return Data(splits, summarise(counts, splits))


def unseen_rows(groups: Sequence[int], are_seen: Iterable[bool]) -> list[int]:
    """Return the places of the rows whose conversation has no seen row. If too few for an interval, return all."""
    seen = set(itertools.compress(groups, are_seen))
    if len(set(groups) - seen) < 2:
        return list(range(len(groups)))
    return [place for place, group in enumerate(groups) if group not in seen]


def _source_counts(reading: Reading, training: Sequence[int]) -> list[dict[str, Any]]:
    used = Counter(reading.entries[index].source for index in training)
    different = Counter(reading.entries[index].source for index in set(training))
    return [
        {"label": source.label, "training": used[number], "distinct": different[number]}
        for number, source in enumerate(reading.sources)
    ]


def summarise(counts: dict[str, Any], splits: Splits) -> dict[str, Any]:
    """Return the content of data.json."""
    used = {"training": len(splits.training), "selection": len(splits.selection), "test": len(splits.test)}
    return {"format_version": FORMAT_VERSION, **counts, "used": used}


class Pool:
    """Holds the rows that held-out prompts are drawn from, with each one's conversation and traffic."""

    def __init__(self, reading: Reading, groups: Sequence[int], traffic: Iterable[int] | None = None) -> None:
        """`traffic` names the rows that a sample stands for, if those are not all."""
        self.reading = reading
        self.groups = groups
        by_source = Counter[int]()
        for entry, requests in zip(reading.entries, reading.requests, strict=True):
            by_source[entry.source] += requests
        self._scales = dict.fromkeys(by_source, 1.0)
        if any(reading.weights):
            self._scales = {source: (reading.weights[source] or 1) / total for source, total in by_source.items()}
        self._totals = defaultdict[Slice, float](float)
        for index in range(len(groups)) if traffic is None else traffic:
            entry = reading.entries[index]
            self._totals[entry.source, entry.category] += self._traffic(index)

    def _traffic(self, index: int) -> float:
        return self.reading.requests[index] * self._scales[self.reading.entries[index].source]

    def all_rows(self) -> Sequence[int]:
        """Order the rows for sampling. A benchmark is cut after its first rows, but a log's are just its first hour."""
        rows = range(len(self.groups))
        is_log = sum(self.reading.requests) > _LOG_LIKE * len(set(self.groups))
        return sorted(rows, key=self.groups.__getitem__) if is_log else rows

    def sample(self, rows: Sequence[int], limit: int | None) -> dict[int, float]:
        return sample_held_out(list(map(self._describe, rows)), self._totals, limit)

    def _describe(self, index: int) -> HeldOutRow:
        entry = self.reading.entries[index]
        return HeldOutRow(
            number=index,
            group=self.groups[index],
            slice=(entry.source, entry.category),
            traffic=self._traffic(index),
            luck=(int(entry.key[:8], 16) + 1) / 16**8,
        )

    def test(self, rows: Sequence[int], limit: int | None, is_seen: IsSeen | None) -> tuple[dict[int, float], int]:
        """Sample the rows that no draft has seen. Return their weights in the rows' order, and how many were seen."""
        fresh = rows
        if is_seen:
            are_seen = map(is_seen, View(self.reading.conversations, rows))
            fresh = [rows[place] for place in unseen_rows([self.groups[index] for index in rows], are_seen)]
        weights = self.sample(fresh, limit)
        return {index: weights[index] for index in fresh if index in weights}, len(rows) - len(fresh)

    def conversations(self, weights: dict[int, float]) -> list[Conversation]:
        numbers: dict[int, int] = {}
        prefixes = self._prefixes(list(weights)) if weights else {}
        return [
            replace(
                self.reading.conversations[index],
                group=numbers.setdefault(self.groups[index], len(numbers)),
                weight=weight,
                prefix=prefixes[index],
            )
            for index, weight in weights.items()
        ]

    def _prefixes(self, rows: Sequence[int]) -> dict[int, int]:
        """Return how many of each row's first tokens are a prefix that other conversations share."""
        count = len(self.groups)
        compared = sorted({*rows, *range(0, count, math.ceil(count / _COMPARED))})
        prompts = [self.reading.conversations[index].prompt for index in compared]
        return dict(zip(compared, longest_prefixes(prompts, [self.groups[index] for index in compared]), strict=True))


def conversation_ids(entries: Sequence[Entry], linker: Linker) -> list[int]:
    """Number the rows' conversations, in the order of a hash of their first distinctive words.

    That order comes from what the users said alone. So no seed, limit, template or shuffled file moves a training
    prompt into the test, and runs that differ in those share their replies.
    """
    linked = linker.link()
    groups = linked.groups.tolist()
    least: dict[int, tuple[int, str]] = {}
    varied = set[int]()
    for entry, group, generic in zip(entries, groups, linked.generic_openings.tolist(), strict=True):
        place = entry.history[min(generic, len(entry.history) - 1)], entry.key
        if least.setdefault(group, place)[0] != place[0]:
            varied.add(group)
        least[group] = min(place, least[group])
    for group in varied:  # The least of many hashes is small, which would put the long conversations first.
        least[group] = int(digest(least[group][0])[:16], 16), least[group][1]
    numbers = {group: number for number, group in enumerate(sorted(least, key=least.__getitem__))}
    return [numbers[group] for group in groups]


def split(
    entries: Sequence[Entry], groups: Sequence[int], taken: Iterable[int] = (), trained: Iterable[int] = ()
) -> Parts:
    """Split rows per source, in the order of their conversations' numbers in `groups`.

    The conversations that a separate test has `taken` are left out. A test part is held out even then, for later.
    Those in `trained` are never held out.
    """
    order = sorted(range(len(entries)), key=lambda index: (groups[index], entries[index].source, entries[index].key))
    # A conversation counts towards the source of its first row.
    sizes = Counter[int]()
    places: dict[int, tuple[int, int]] = {}
    for index in order:
        if groups[index] not in places:
            source = entries[index].source
            places[groups[index]] = source, sizes[source]
            sizes[source] += 1
    fault = f"The data holds {len(places)} distinct conversations, and splitting a source takes at least 3."
    require(max(sizes.values(), default=0) >= 3, f"{fault} Add prompts.")
    held = {source: held_out_count(size) for source, size in sizes.items()}
    # The rows that are taken are dropped last, so that they move no other conversation across a boundary.
    dropped = set(taken)
    kept = [index for index in order if groups[index] not in dropped]
    parts = Parts(training=[], selection=[], test=[], leaked=len(order) - len(kept))
    for group in set(trained):
        places[group] = places[group][0], len(places)
    for index in kept:
        source, place = places[groups[index]]
        if place < held[source]:
            parts.selection.append(index)
        elif place < 2 * held[source]:
            parts.test.append(index)
        else:
            parts.training.append(index)
    if parts.training and not parts.selection:  # The separate test took them all.
        first = groups[parts.training[0]]
        parts.selection.extend(index for index in parts.training if groups[index] == first)
        del parts.training[: len(parts.selection)]
    require(parts.training, "Every training prompt is also in eval.path. Unset it to test on a held-out part.")
    return parts


def held_out_count(conversations: int) -> int:
    """Return how many of a source's conversations are held out for selection. As many again are for the test."""
    return min(1000, max(1, conversations // 20, min(8, conversations // 5))) if conversations >= 3 else 0


def mix(
    indices: Sequence[int], entries: Sequence[Entry], *, weights: Sequence[float | None], limit: int | None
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
