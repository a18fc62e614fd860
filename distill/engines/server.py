"""Sends waves of prompts to a running engine, and times them."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distill import Prompt, Sampling, UserError, digest, require
from distill.engines.base import Engine
from distill.engines.client import Client, concurrently
from distill.engines.waves import Counters, EngineRequest, Wave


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

    def serve(self, prompts: Sequence[Prompt], concurrency: int = 1) -> Wave:
        """Send the prompts, `concurrency` at a time, and return the replies with the engine's counters."""
        self.engine.forget_replies(self.client)
        before = self.engine.totals(self.client)
        began = time.perf_counter()
        answers = sorted(concurrently(lambda place: self._ask(place, prompts[place]), range(len(prompts)), concurrency))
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

    def _ask(self, place: int, prompt: Prompt) -> _Answer:
        sent = time.perf_counter()
        seed = int(digest([self.seed, prompt])[:7], 16)
        request = EngineRequest(prompt, self.sampling, self.max_new_tokens, seed=seed, cache_name=self.cache_name)
        try:
            output, counters = self.engine.generate(self.client, request)
        except (LookupError, TypeError, AttributeError) as error:
            raise UserError(f"The reply of {self.client.root} lacks {error}. Is serve.engine right?") from None
        are_ids = isinstance(output, list) and output and all(isinstance(token, int) for token in output)
        require(are_ids, f"{self.client.root} returns no token ids. It needs a newer version of the engine.")
        return _Answer(place, output, counters, seconds=time.perf_counter() - sent)
