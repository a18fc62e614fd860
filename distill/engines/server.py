"""Sends prompts to a running engine, and reads its own counters."""

import math
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import multimode
from typing import Any, ClassVar, NamedTuple

from distill import Prompt, Sampling, UserError, digest, require
from distill.engines.client import Client, concurrently
from distill.sampling import NO_PENALTIES


class Counters(NamedTuple):
    steps: int = 0  # Verifications, as the engine counts them; 0 if it does not.
    proposed: int = 0
    accepted: int = 0


def count_in(fields: Mapping[str, Any] | None, name: str) -> int:
    """Read a counter of a reply. Engines leave one out, or send null, if no round moved it."""
    count = (fields or {}).get(name) or 0
    require(isinstance(count, int) and count >= 0, f"The engine's reply has a {name} that is not a count.")
    return count


@dataclass(frozen=True)
class Wave:
    """Holds the outputs, time and counters of some requests that were served together."""

    prompts: Sequence[Prompt]
    outputs: list[list[int]]
    seconds: float
    counters: Counters
    latencies: Sequence[float] = ()  # The seconds of each request.

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs))

    @property
    def emitted(self) -> int:
        """Count the tokens that rounds emitted, which leaves out each prefill's token."""
        return self.tokens - len(self.outputs)

    @property
    def rounds(self) -> int:
        """Estimate the rounds as the larger of two counts that both err low.

        Engines count no step for a round with no draft, and may count accepted tokens past the reply's end.
        """
        return max(self.counters.steps, self.emitted - self.counters.accepted)


@dataclass
class Server(ABC):
    """Sends requests to a running engine. A subclass knows its HTTP interface and its counters."""

    owner: ClassVar[str]  # What the engine calls itself in /v1/models.
    slots_flag: ClassVar[str] = "limit on requests"

    client: Client
    sampling: Sampling
    max_new_tokens: int
    seed: int
    cache_name: str | None = None  # Requests of one name may reuse each other's prefill. None never does.

    @abstractmethod
    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        """Return a reply and its counters. The seed is sent only where it does not change the cost of sampling."""

    @classmethod
    def sampling_fields(cls, sampling: Sampling) -> dict[str, Any]:
        """Return the fields of a request that ask for this sampling, and turn the server's own defaults off."""
        fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
        return fields | {"min_p": 0} | NO_PENALTIES

    def forget_replies(self) -> None:  # noqa: B027  Most engines draft only from a request's own tokens.
        """Keep the server from drafting out of earlier replies, since a measurement sends some prompts again."""

    def totals(self) -> dict[str, int]:
        return {}

    def counters(self, before: dict[str, int], replies: Counters, tokens: int) -> Counters:
        """Return a wave's counters, given the server's totals before it and the sum of its replies' counters."""
        return replies

    def slots(self) -> float:
        """Return how many requests the server works on at once, or infinity if it does not tell."""
        return math.inf

    def depth(self, alone: Sequence[Wave]) -> int:
        """Infer the proposal depth, which no two engines tell alike. Replies vote: a last round may go uncounted."""
        depths = [math.ceil(wave.counters.proposed / wave.rounds) for wave in alone if wave.rounds]
        return max(multimode(filter(None, depths)), default=1)

    def serve(self, prompts: Sequence[Prompt], concurrency: int = 1) -> Wave:
        def request(index: int) -> tuple[int, list[int], Counters, float]:
            sent = time.perf_counter()
            try:
                output, counters = self.generate(prompts[index], int(digest([self.seed, prompts[index]])[:7], 16))
            except (LookupError, TypeError, AttributeError) as error:
                raise UserError(f"The reply of {self.client.root} lacks {error}. Is serve.engine right?") from None
            are_ids = isinstance(output, list) and output and all(isinstance(token, int) for token in output)
            require(are_ids, f"{self.client.root} returns no token ids. It needs a newer version of the engine.")
            return index, output, counters, time.perf_counter() - sent

        self.forget_replies()
        before = self.totals()
        began = time.perf_counter()
        _, outputs, own, latencies = zip(*sorted(concurrently(request, range(len(prompts)), concurrency)), strict=True)
        seconds = time.perf_counter() - began
        replies = Counters(*map(sum, zip(*own, strict=True)))
        return Wave(prompts, list(outputs), seconds, self.counters(before, replies, sum(map(len, outputs))), latencies)

    def _metrics(self, prefix: str) -> dict[str, int]:
        """Fetch the Prometheus counters that have this prefix, each summed over its labels."""
        sums: dict[str, int] = {}
        for name, value in re.findall(rf"(?m)^{prefix}:(\w+)_total(?:{{.*}})? (\S+)", self.client.text("/metrics")):
            sums[name] = sums.get(name, 0) + round(float(value))
        return sums
