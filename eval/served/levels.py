"""Forms the waves of requests that an engine is tested with, and computes the figures of one level of concurrency."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import fmean

import numpy as np

from distill import Prompt, terms_of
from distill.data import Conversation
from distill.engines.launch import Speculation
from distill.engines.waves import Wave
from eval.outputs import Pair
from eval.stats import Estimate, paired_ratio, pooled_accept_length

FILL = 2  # A wave's requests for each of the server's slots, so that it runs mostly at full load.

Requests = list[Conversation]


def split_into_waves(
    prompts: Sequence[Conversation], concurrency: int, *, least: int = 4, fill: int = FILL
) -> list[Requests]:
    """Split prompts into waves of about `fill` times the concurrency, keeping each conversation in one wave.

    Prompts repeat only in a wave that would otherwise leave slots empty. The copies then share their weight.
    """
    grouped = [
        each if each.group is not None else replace(each, group=-1 - place) for place, each in enumerate(prompts)
    ]
    if concurrency == 1:
        return [[each] for each in grouped]
    groups = defaultdict[int | None, Requests](list)
    for each in grouped:
        groups[each.group].append(each)
    size = fill * concurrency
    waves: list[Requests] = [[] for _ in range(min(len(groups), max(least, len(prompts) // size)))]
    for group in groups.values():
        min(waves, key=len).extend(group)
    return [wave if len(wave) >= concurrency else _fill_with_copies(wave, size) for wave in waves]


def shared_prefixes(prompts: Sequence[Conversation]) -> set[Prompt]:
    """Return the prefixes that held-out prompts have with other conversations."""
    return {each.prompt[: each.prefix] for each in prompts if each.prefix}


def _fill_with_copies(wave: Requests, size: int) -> Requests:
    copies = itertools.islice(itertools.cycle(wave), size)
    return [replace(each, weight=each.weight * len(wave) / size) for each in copies]


@dataclass(frozen=True)
class Served:
    """Holds the waves that one server served, and what is known of how it was started."""

    waves: Sequence[Wave]
    depth: int = 0
    draft: str | None = None
    speculation: Speculation | None = None
    command: str | None = None

    @property
    def outputs(self) -> list[tuple[int, ...]]:
        return [tuple(output) for wave in self.waves for output in wave.outputs]

    @property
    def tokens_per_second(self) -> float:
        return sum(wave.tokens for wave in self.waves) / sum(wave.seconds for wave in self.waves)

    @property
    def seconds_per_token(self) -> float:
        """Return the mean over the requests of their latency per token."""
        latencies = (seconds for wave in self.waves for seconds in wave.latencies)
        return fmean(seconds / len(output) for seconds, output in zip(latencies, self.outputs, strict=True))


@dataclass(frozen=True)
class ServedLevel:
    """Holds the same waves of requests as each server served them. Its figures are weighted as the traffic is."""

    concurrency: int
    requests: Sequence[Requests]
    plain: Served | None
    chosen: Served  # This is `plain` where the tuning found that no draft pays.
    best: Served  # The draft at its best.
    rivals: Mapping[str, Served] = field(default_factory=dict)
    cold: "ServedLevel | None" = None  # If shared prefixes were warm: the same waves with nothing cached.

    @property
    def repeats_prompts(self) -> bool:
        return any(len({each.prompt for each in wave}) < len(wave) for wave in self.requests)

    @property
    def units(self) -> list[int | None]:
        """Label the waves, so that those with different labels share no conversation."""
        return [wave[0].group for wave in self.requests]

    def by_adapter(self) -> dict[str, "ServedLevel"]:
        """Split lone requests by their adapters, if they have any. Engines count a larger wave only as a whole."""
        places = defaultdict[str | None, list[int]](list)
        for place, wave in enumerate(self.requests if self.concurrency == 1 else ()):
            places[terms_of(wave[0].prompt).adapter].append(place)
        return {name or "(none)": self._part(own) for name, own in places.items()} if any(places) else {}

    def _part(self, places: Sequence[int]) -> "ServedLevel":
        def cut(served: Served) -> Served:
            return replace(served, waves=[served.waves[place] for place in places])

        best = cut(self.best)
        requests = [self.requests[place] for place in places]
        return ServedLevel(self.concurrency, requests, self.plain and cut(self.plain), chosen=best, best=best)

    def accept_length(self, served: Served) -> float:
        """Pool the waves' rounds. Engines count those for a whole wave, so its requests weigh alike here."""
        weights = [fmean(each.weight for each in wave) for wave in self.requests]
        weighted = zip(weights, served.waves, strict=True)
        return pooled_accept_length((weight * wave.emitted, weight * wave.rounds) for weight, wave in weighted)

    def ratio(self, first: Served, second: Served) -> Estimate:
        """Return the speed of `second` over that of `first`."""
        if first is second:
            return Estimate(1.0, 1.0, 1.0)
        rows = defaultdict[int | None, np.ndarray](lambda: np.zeros(5))
        for unit, requests, one, other in zip(self.units, self.requests, first.waves, second.waves, strict=True):
            weights = np.array([each.weight for each in requests])
            rows[unit] += [*_weigh(one, weights), *_weigh(other, weights), weights.sum()]
        table = np.array(list(rows.values()))
        return paired_ratio(table[:, :2], table[:, 2:4], table[:, 4])

    def pairs(self, served: Served) -> Iterator[Pair]:
        """Yield each request's output from this server beside the plain server's, or beside itself if there is none."""
        prompts = (each.prompt for wave in self.requests for each in wave)
        yield from map(Pair, prompts, (self.plain or served).outputs, served.outputs)


def _weigh(wave: Wave, weights: np.ndarray) -> tuple[float, float]:
    """Return a wave's weighted seconds and tokens. Its requests share its time in proportion to their latencies."""
    seconds = wave.seconds * np.average(weights, weights=wave.latencies or None)
    return float(seconds), float(weights @ list(map(len, wave.outputs)))
