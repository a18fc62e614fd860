"""Sends token ids to a running engine, and reads its own counters."""

import math
import re
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import multimode
from typing import Any

from conf.schema import ServerConfig
from distill.data.conversation import Prompt
from distill.errors import UserError, require
from distill.files import digest
from distill.sampling import Sampling
from eval.client import Client, concurrently
from eval.serving.waves import Counters, Wave

_SETTLE_SECONDS = 5


@dataclass
class Server(ABC):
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


class LlamaCpp(Server):
    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        body = {
            "prompt": prompt,
            "n_predict": self.max_new_tokens,
            "seed": seed,
            "samplers": ["temperature", "top_k", "top_p"],
        }
        reply = self.client.json(
            "/completion", body | vars(self.sampling) | {"cache_prompt": False, "return_tokens": True}
        )
        return reply["tokens"], Counters(0, *(reply["timings"].get(key, 0) for key in ("draft_n", "draft_n_accepted")))

    def slots(self) -> float:
        return self.client.json("/props").get("total_slots") or math.inf

    def depth(self, alone: Sequence[Wave]) -> int:
        """It drafts no further than the reply may go, so this is the depth that best explains the tokens drafted."""

        def drafted(depth: int, wave: Wave) -> float:
            pace = (wave.tokens - 1) / max(1, wave.rounds)
            return sum(min(depth, self.max_new_tokens - 2 - number * pace) for number in range(wave.rounds))

        least = super().depth(alone)
        candidates = range(max(1, least - 1), 2 * least + 1)
        return min(candidates, key=lambda d: abs(sum(drafted(d, wave) - wave.counters.proposed for wave in alone)))

    def totals(self) -> dict[str, int]:
        return self._metrics("llamacpp") if self.client.json("/props").get("endpoint_metrics") else {}

    def counters(self, before: dict[str, int], replies: Counters, tokens: int) -> Counters:
        """Steps come from the totals of newer builds, unless other requests have moved those too."""
        after = self.totals()
        steps, proposed = (
            after.get(k, 0) - before.get(k, 0) for k in ("spec_decode_num_drafts", "spec_decode_num_draft_tokens")
        )
        return replies._replace(steps=steps if proposed == replies.proposed else 0)


class Vllm(Server):
    _model = ""

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        body = vars(self.sampling) | {"top_k": self.sampling.top_k or -1, "min_p": 0, "repetition_penalty": 1}
        body |= {"model": self._model, "prompt": prompt, "max_tokens": self.max_new_tokens, "return_token_ids": True}
        body |= {"cache_salt": uuid.uuid4().hex} | (
            {} if self.sampling.greedy else {"seed": seed}
        )  # No cached prefill.
        return self.client.json("/v1/completions", body)["choices"][0]["token_ids"], Counters()

    def totals(self) -> dict[str, int]:
        self._model = self._model or self.client.model()
        totals = self._metrics("vllm")
        require(totals, f"{self.client.root} keeps no counters. Start it without --disable-log-stats.")
        return totals

    def counters(self, before: dict[str, int], replies: Counters, tokens: int) -> Counters:
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:  # A reply can arrive before its last step is counted.
            moved = {name: value - before.get(name, 0) for name, value in self.totals().items()}
            if moved.get("generation_tokens", 0) >= tokens or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        names = ("drafts", "draft_tokens", "accepted_tokens")
        counters = Counters(*(moved.get(f"spec_decode_num_{name}", 0) for name in names))
        quiet = moved.get("generation_tokens", 0) <= tokens + counters.proposed
        require(quiet, f"{self.client.root} serves other requests too, and its counters mix them. Use a quiet server.")
        return counters


class Sglang(Server):
    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        options = vars(self.sampling) | {"top_k": self.sampling.top_k or -1, "max_new_tokens": self.max_new_tokens}
        body = {"input_ids": prompt, "sampling_params": options | {"sampling_seed": seed}}
        reply = self.client.json("/generate", body | {"cache_salt": uuid.uuid4().hex})
        names = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")  # Absent with no round.
        return reply["output_ids"], Counters(*(reply["meta_info"].get(name, 0) for name in names))


SERVERS: dict[str, Any] = {"vllm": Vllm, "sglang": Sglang, "llama.cpp": LlamaCpp}
_OWNERS = {"vllm": "vllm", "sglang": "sglang", "llamacpp": "llama.cpp"}


def connect(url: str, config: ServerConfig, engine: str | None) -> tuple[str, Client]:
    """The engine's name, which it tells unless it is given. Nothing is retried, since that would spoil the timing."""
    client = Client(url, replace(config, retries=0))
    listed = client.json("/v1/models").get("data")
    owners = [model.get("owned_by") for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []
    told = next((_OWNERS[owner] for owner in owners if owner in _OWNERS), None)
    require(not (told and engine) or told == engine, f"serve.engine is {engine}, and {client.root} is {told}.")
    require((told or engine) in SERVERS, f"{client.root} does not say which engine it is. Set serve.engine.")
    return str(told or engine), client
