"""Sends prompts to a running engine, and reads its own counters."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import ClassVar, NamedTuple

from distill import Prompt, Sampling, UserError, digest, require
from distill.engines.client import Client, concurrently


class Counters(NamedTuple):
    steps: int = 0  # Verifications, as the engine counts them; 0 if it does not.
    proposed: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Wave:
    """Some requests, served together."""

    prompts: Sequence[Prompt]
    outputs: list[list[int]]
    seconds: float
    counters: Counters

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs))

    @property
    def emitted(self) -> int:
        """By rounds: the prefill's token is in none."""
        return self.tokens - len(self.outputs)

    @property
    def rounds(self) -> int:
        """Engines leave out a round with no draft, and may count accepted tokens past the reply's end.

        The first spoils their count of steps, and the second the count that the tokens imply. Both err low.
        """
        return max(self.counters.steps, self.emitted - self.counters.accepted)


@dataclass
class Server(ABC):
    """A running engine. A subclass knows its HTTP interface and its counters."""

    owner: ClassVar[str]  # What the engine calls itself in /v1/models.

    client: Client
    sampling: Sampling
    max_new_tokens: int
    seed: int

    @abstractmethod
    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]: ...

    def totals(self) -> dict[str, int]:
        return {}

    def counters(self, before: dict[str, int], replies: Counters, tokens: int) -> Counters:
        """Of a wave, from the totals before it and the sum of its replies' own."""
        return replies

    def slots(self) -> float:
        """How many requests it works on at once, if it tells."""
        return math.inf

    def depth(self, alone: Sequence[Wave]) -> int:
        """No engine tells it the same way. A reply's last round may be uncounted, so the replies vote."""
        depths = [math.ceil(wave.counters.proposed / wave.rounds) for wave in alone if wave.rounds]
        return max(multimode(filter(None, depths)), default=1)

    def serve(self, prompts: Sequence[Prompt], concurrency: int = 1) -> Wave:
        def request(index: int) -> tuple[int, list[int], Counters]:
            try:
                output, counters = self.generate(prompts[index], int(digest([self.seed, prompts[index]])[:7], 16))
            except (LookupError, TypeError) as error:
                raise UserError(f"The reply of {self.client.root} lacks {error}. Is serve.engine right?") from None
            require(output, f"{self.client.root} returns no token ids. It needs a newer version of the engine.")
            return index, output, counters

        before, began = self.totals(), time.perf_counter()
        _, outputs, own = zip(*sorted(concurrently(request, range(len(prompts)), concurrency)), strict=True)
        seconds, replies = time.perf_counter() - began, Counters(*map(sum, zip(*own, strict=True)))
        return Wave(prompts, list(outputs), seconds, self.counters(before, replies, sum(map(len, outputs))))

    def _metrics(self, prefix: str) -> dict[str, int]:
        """Prometheus counters, summed over their labels."""
        sums: dict[str, int] = {}
        for name, value in re.findall(rf"(?m)^{prefix}:(\w+)_total(?:{{.*}})? (\S+)", self.client.text("/metrics")):
            sums[name] = sums.get(name, 0) + round(float(value))
        return sums
