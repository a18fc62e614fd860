"""Compares accept lengths by counted rounds, in all and in each slice. Unlike wall time, a count has no noise."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from eval.decode import Decoded
from eval.slices import slices_of
from eval.stats import Estimate, paired_ratio, pooled_accept_length

_ALL = "all", "traffic"
_LEAST_SHARE = 0.05  # Of the traffic. A smaller slice decides nothing.


class Counted(NamedTuple):
    """Holds a reply, and the rounds that a draft takes along it."""

    run: Decoded
    rounds: float

    @property
    def weighted(self) -> tuple[float, float]:
        """Return its tokens after the first and its rounds, times the traffic that it stands for."""
        return self.run.weight * (len(self.run.output_ids) - 1), self.run.weight * self.rounds


@dataclass(frozen=True)
class Change:
    """Holds a slice's accept length, and its ratio to an earlier one."""

    kind: str
    name: str
    share: float  # Of the traffic.
    accept_length: float
    ratio: Estimate

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> Self:
        return replace(cls(**record), ratio=Estimate(**record["ratio"]))

    def is_drop(self, loss: float) -> bool:
        """Return whether a slice with real traffic has surely lost something, and probably this share or more."""
        return self.share >= _LEAST_SHARE and self.ratio.below_one and self.ratio.value <= 1 - loss

    def __str__(self) -> str:
        return f"{self.kind} {self.name}, at {self.ratio}"


def counted_accept_length(counts: Iterable[Counted]) -> float:
    return pooled_accept_length(each.weighted for each in counts)


def estimated_accept_length(counts: Sequence[Counted]) -> Estimate:
    """Return the accept length with its interval over conversations."""
    sums = _by_conversation(counts)
    return _ratio(sums, sums[:, [2, 2, 2]])


def paired_changes(now: Sequence[Counted], then: Sequence[Counted]) -> list[Change]:
    """Compare two drafts along the same replies. The first change is that of all traffic."""
    changes = []
    for key, part in _parts(now).items():
        sides = [_by_conversation([side[index] for index in part]) for side in (now, then)]
        changes.append(_change(key, now, part, ratio=_ratio(*sides)))
    return changes


def unpaired_changes(now: Sequence[Counted], then: Sequence[Counted]) -> list[Change]:
    """Compare one draft along new replies and along earlier ones. A new slice is held against all earlier replies."""
    earlier = _parts(then)
    changes = []
    for key, part in _parts(now).items():
        new = _by_conversation([now[index] for index in part])
        old = _by_conversation([then[index] for index in earlier.get(key, earlier[_ALL])])
        # Each conversation is on one side only, so the jackknife leaves out one of either.
        ratio = _ratio(np.vstack([new, 0 * old]), np.vstack([0 * new, old]))
        changes.append(_change(key, now, part, ratio=ratio))
    return changes


def _parts(counts: Sequence[Counted]) -> dict[tuple[str, str], list[int]]:
    slices = slices_of([each.run for each in counts])
    return {_ALL: list(range(len(counts)))} | slices


def _by_conversation(counts: Sequence[Counted]) -> np.ndarray:
    """Return [conversations, 3]: the weighted tokens, the weighted rounds, and the weight."""
    sums = defaultdict[int, np.ndarray](lambda: np.zeros(3))
    for index, each in enumerate(counts):
        sums[index if each.run.conversation is None else each.run.conversation] += (*each.weighted, each.run.weight)
    return np.array(list(sums.values()))


def _ratio(now: np.ndarray, then: np.ndarray) -> Estimate:
    if not (now[:, 1].any() and then[:, 1].any()):  # Every reply ended at its first token.
        return Estimate(1.0)
    return paired_ratio(now[:, :2], then[:, :2], now[:, 2] + then[:, 2])


def _change(key: tuple[str, str], counts: Sequence[Counted], part: Sequence[int], *, ratio: Estimate) -> Change:
    own = [counts[index] for index in part]
    share = sum(each.run.weight for each in own) / sum(each.run.weight for each in counts)
    return Change(*key, share=share, accept_length=counted_accept_length(own), ratio=ratio)
