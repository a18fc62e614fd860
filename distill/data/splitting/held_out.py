"""Samples held-out prompts by conversation, and weights them so that they stand for the traffic."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

Key = TypeVar("Key", bound=Hashable)
Slice = tuple[int, str | None]  # A source's number, and a category.

_REST: Slice = -1, None  # The slices that are too small to get prompts of their own.


class HeldOutRow(NamedTuple):
    """Describes a distinct row, as sampling sees it."""

    number: int  # Its index in the data.
    group: int  # Its conversation.
    slice: Slice
    traffic: float  # How often it was asked, scaled by its source's weight.
    luck: float  # A fixed number in (0, 1] that says nothing about its content.


def sample_held_out(rows: Sequence[HeldOutRow], totals: Mapping[Slice, float], limit: int | None) -> dict[int, float]:
    """Choose up to `limit` rows, and return the weight of each by its index. The weights are 1 on average.

    `totals` is the traffic of each slice in all the data. The rows must come in an order of conversations that says
    nothing about their content. Every prefix of the result is spread over the slices.
    """
    count = min(len(rows), limit or len(rows))
    present = sorted(dict.fromkeys(row.slice for row in rows), key=lambda name: -totals[name])
    own = set(present if count == len(rows) else present[: max(1, count // 2)])
    slices = defaultdict[Slice, list[HeldOutRow]](list)
    for row in rows:
        slices[row.slice if row.slice in own else _REST].append(row)
    shares = defaultdict[Slice, float](float)
    for name, traffic in totals.items():
        shares[name if name in own else _REST] += traffic
    # A slice with no held-out row is a small one, so the large ones should not speak for most of it.
    unsampled = 0.0 if _REST in slices else shares[_REST] / max(1, len(slices))
    least = 2 if 4 * len(slices) <= count else 1  # Two prompts give a slice an interval.
    sizes = _apportion({name: (shares[name], len(part)) for name, part in slices.items()}, count, least)
    chosen = []
    for name, size in sizes.items():
        weights = _sample_slice(slices[name], size)
        scale = (shares[name] + unsampled) / sum(weights.values())
        chosen += [(place / size, index, scale * weight) for place, (index, weight) in enumerate(weights.items())]
    total = sum(weight for *_, weight in chosen)
    return {index: round(weight * count / total, 9) for _, index, weight in sorted(chosen, key=lambda each: each[0])}


def _sample_slice(rows: Sequence[HeldOutRow], count: int) -> dict[int, float]:
    """Choose `count` rows of one slice. No conversation gives a second row before each has given one."""
    groups = defaultdict[int, list[HeldOutRow]](list)
    for row in rows:
        groups[row.group].append(row)
    traffic = {group: sum(row.traffic for row in own) for group, own in groups.items()}
    lucks = {group: (place + 0.5) / len(groups) for place, group in enumerate(groups)}
    weights = _priority_sample({group: (traffic[group], lucks[group]) for group in groups}, count)
    sizes = _apportion({group: (weight, len(groups[group])) for group, weight in weights.items()}, count, least=1)
    chosen = []
    for group, size in sizes.items():
        own = _priority_sample({row.number: (row.traffic, row.luck) for row in groups[group]}, size)
        scale = weights[group] / sum(own.values())
        chosen += [(place, index, scale * weight) for place, (index, weight) in enumerate(own.items())]
    return {index: weight for _, index, weight in sorted(chosen, key=lambda each: each[0])}


def _priority_sample(items: Mapping[Key, tuple[float, float]], count: int) -> dict[Key, float]:
    """Draw items, each given as its traffic and a uniform number in (0, 1]. Return unbiased weights.

    This is priority sampling (Duffield, Lund and Thorup, 2007): heavy items are the likeliest, so weights vary little.
    """
    priorities = {key: traffic / luck for key, (traffic, luck) in items.items()}
    best = heapq.nlargest(count + 1, priorities, key=priorities.__getitem__)
    threshold = priorities[best[count]] if len(best) > count else 0.0
    return {key: max(items[key][0], threshold) for key in best[:count]}


def _apportion(parts: Mapping[Key, tuple[float, int]], count: int, least: int) -> Counter[Key]:
    """Deal `count` places in proportion to the parts, each given as its weight and the most places that it can fill."""
    claims = (
        (place >= least, (place + 0.5) / weight, number, key)
        for number, (key, (weight, most)) in enumerate(parts.items())
        for place in range(min(most, count))
    )
    return Counter(key for *_, key in heapq.nsmallest(count, claims))
