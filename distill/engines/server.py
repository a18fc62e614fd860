"""Sends waves of prompts to a running engine, and times them."""

import time
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from distill import Prompt, Sampling, UserError, digest, require, strip_marks, terms_of
from distill.engines.base import Engine
from distill.engines.client import Client, concurrently
from distill.engines.waves import Counters, EngineRequest, Wave

_OWN_TOKENS = 16  # Requests that agree on so many tokens after their prefix would find their own text in the cache.


def opening(prompt: Prompt, prefix: int) -> Prompt:
    """Return a prompt's prefix with the start of its own text."""
    return prompt[: prefix + _OWN_TOKENS]


class _Answer(NamedTuple):
    place: int  # Of its prompt in the wave.
    output: list[int]
    counters: Counters
    seconds: float


@dataclass
class Server:
    """A running server of any engine, with the settings of the requests that are sent to it."""

    engine: Engine
    client: Client
    sampling: Sampling
    max_new_tokens: int
    seed: int
    cache_name: str | None = None  # Requests of one name may reuse each other's prefill. None never does.
    prefixes: Sequence[int] = ()  # For each prompt of the next wave, the tokens that are cached before it is timed.

    def serve(self, prompts: Sequence[Prompt], concurrency: int = 1) -> Wave:
        """Send the prompts, `concurrency` at a time, and return the replies with the engine's counters."""
        self.engine.forget_replies(self.client)
        names = self._cache_prefixes(prompts, concurrency) if any(self.prefixes) else [self.cache_name] * len(prompts)
        before = self.engine.totals(self.client)
        began = time.perf_counter()
        answers = self._ask_all(list(zip(prompts, names, strict=True)), concurrency)
        seconds = time.perf_counter() - began
        outputs = [answer.output for answer in answers]
        replies = Counters(
            steps=sum(answer.counters.steps for answer in answers),
            proposed=sum(answer.counters.proposed for answer in answers),
            accepted=sum(answer.counters.accepted for answer in answers),
        )
        counters = self.engine.counters(self.client, before, replies, tokens=sum(map(len, outputs)))
        return Wave(prompts, outputs, seconds, counters=counters, latencies=[answer.seconds for answer in answers])

    def slots(self) -> float:
        """Return how many requests the server works on at once, or infinity if it does not tell."""
        return self.engine.slots(self.client)

    def depth(self, alone: Sequence[Wave]) -> int:
        """Infer the proposal depth from waves of one request each."""
        return self.engine.infer_depth(alone, self.max_new_tokens)

    def _cache_prefixes(self, prompts: Sequence[Prompt], concurrency: int) -> list[str | None]:
        """Have the server read the prefixes into new caches, and return the name of each request's cache.

        Requests with the same opening get different caches. Where an engine has only one, the later ones go without.
        """
        wave = uuid.uuid4().hex
        copies = Counter[Prompt]()
        names: list[str | None] = []
        for prompt, prefix in zip(prompts, self.prefixes, strict=True):
            copy = copies[opening(prompt, prefix)]
            copies[opening(prompt, prefix)] += 1
            names.append(f"{wave}-{copy}" if prefix and (self.engine.names_caches or not copy) else None)
        wanted = [
            (prompt[:prefix], name) for prompt, prefix, name in zip(prompts, self.prefixes, names, strict=True) if name
        ]
        first = [] if self.engine.names_caches else wanted[:concurrency]  # Such an engine holds a copy in each slot.
        requests = [*(each for each in dict.fromkeys(wanted) if each not in first), *first]
        before = self.engine.totals(self.client)
        replace(self, max_new_tokens=1)._ask_all(requests, concurrency)
        self.engine.counters(self.client, before, Counters(), tokens=len(requests))  # It waits until all are counted.
        return names

    def _ask_all(self, requests: Sequence[tuple[Prompt, str | None]], concurrency: int) -> list[_Answer]:
        return sorted(concurrently(lambda place: self._ask(place, *requests[place]), range(len(requests)), concurrency))

    def _ask(self, place: int, prompt: Prompt, cache_name: str | None) -> _Answer:
        sent = time.perf_counter()
        seed = int(digest([self.seed, prompt])[:7], 16)
        terms = terms_of(prompt)
        request = EngineRequest(
            tuple(strip_marks(prompt)),
            self.sampling,
            terms.limit(self.max_new_tokens),
            seed=seed,
            cache_name=cache_name,
            fields=self.engine.terms_fields(self.client, terms),
        )
        try:
            output, counters = self.engine.generate(self.client, request)
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"The reply of {self.client.root} lacks {error}. Is serve.engine right?") from None
        are_ids = isinstance(output, list) and output and all(isinstance(token, int) for token in output)
        require(are_ids, f"{self.client.root} returns no token ids. It needs a newer version of the engine.")
        return _Answer(place, output, counters, seconds=time.perf_counter() - sent)
