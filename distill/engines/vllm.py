"""Describes vLLM: what it serves, its command, and its counters."""

import json
import shlex
import time
import uuid
from collections.abc import Iterator

from distill import Prompt, require
from distill.drafters import Traits
from distill.engines.base import CLOSED_TARGETS, OPEN_TARGETS, Deployment, Engine
from distill.engines.server import Counters, Server
from distill.sampling import NO_PENALTIES

_SETTLE_SECONDS = 5


class VllmServer(Server):
    owner = "vllm"
    _model = ""

    def generate(self, prompt: Prompt, seed: int) -> tuple[list[int], Counters]:
        body = vars(self.sampling) | {"top_k": self.sampling.top_k or -1, "min_p": 0} | NO_PENALTIES
        body |= {"model": self._model, "prompt": prompt, "max_tokens": self.max_new_tokens, "return_token_ids": True}
        body["cache_salt"] = uuid.uuid4().hex  # So that no prefill comes from its cache.
        body |= {} if self.sampling.greedy else {"seed": seed}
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


class Vllm(Engine):
    name, title, position = "vllm", "vLLM", 1
    formats, server = ("native", "speculators"), VllmServer

    def tapped_targets(self, draft: Traits) -> tuple[tuple[str, ...], tuple[str, ...]]:
        # OLMo 2 is in neither list: vLLM runs it by its transformers backend, whose taps have not been tried.
        closed = (kind for kind in (*CLOSED_TARGETS, "gemma3_text") if kind != "olmo2")
        return (*OPEN_TARGETS, "qwen2", "phi3", "granite", "deepseek_v3"), tuple(closed)

    def samples_drafts(self, draft: Traits) -> bool:
        return True

    def verifies_blocks(self, draft: Traits) -> bool:
        return True

    def notes(self, deployment: Deployment) -> Iterator[str]:
        if deployment.short_context:
            yield "Keep --max-model-len: vLLM can crash past the draft's context, which is shorter than the target's."
        if deployment.verifies_blocks:
            yield "Block verification needs vLLM's default GPU runner."

    def instructions(self, deployment: Deployment) -> tuple[str, str]:
        method, depth = self.method(deployment.draft), deployment.depth
        settings = {"method": method, "model": deployment.place, "num_speculative_tokens": depth}
        settings |= {"draft_sample_method": "probabilistic"} if deployment.samples else {}
        settings |= {"rejection_sample_method": "block"} if deployment.verifies_blocks else {}
        flags = [*deployment.model_flags(), "--speculative-config", json.dumps(settings)]
        flags += ["--max-model-len", str(deployment.short_context)] if deployment.short_context else []
        return "bash", shlex.join(["vllm", "serve", deployment.target.name, *flags])
