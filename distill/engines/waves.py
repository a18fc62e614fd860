"""Defines a request to an engine, the counters that come back, and a wave of requests that were served together."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from distill import Prompt, Sampling, require
from distill.engines.client import Client
from distill.marks import Terms
from distill.sampling import NO_PENALTIES

Totals = dict[str, int]  # A server's own counters since it started, by name.


@dataclass(frozen=True)
class EngineRequest:
    prompt: Prompt
    sampling: Sampling
    max_new_tokens: int
    seed: int  # An engine sends it only where it does not change the cost of sampling.
    cache_name: str | None = None  # Requests of one name may reuse each other's prefill. None never does.
    fields: Mapping[str, Any] = field(default_factory=dict)  # The engine's `terms_fields` for this prompt.


class Counters(NamedTuple):
    steps: int = 0  # Verifications, as the engine counts them; 0 if it does not.
    proposed: int = 0
    accepted: int = 0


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


def usual_sampling_fields(sampling: Sampling) -> dict[str, Any]:
    """Return the fields with which most servers take this sampling, and turn their own defaults off."""
    fields = {"temperature": sampling.temperature, "top_p": sampling.top_p, "top_k": sampling.top_k or -1}
    return fields | {"min_p": 0} | NO_PENALTIES


def usual_terms_fields(terms: Terms) -> dict[str, Any]:
    """Return the fields with which OpenAI's API takes a request's terms."""
    fields: dict[str, Any] = {"model": terms.adapter, "stop": list(terms.stop)}
    if terms.grammar:
        require(terms.grammar.kind == "json", "This server takes no regex or grammar. Set data.constraints=false.")
        schema = {"name": "reply", "schema": json.loads(terms.grammar.text)}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {name: value for name, value in fields.items() if value}


def read_count(fields: Mapping[str, Any] | None, name: str) -> int:
    """Read a counter of a reply. Engines leave one out, or send null, if no round moved it."""
    count = (fields or {}).get(name) or 0
    require(isinstance(count, int) and count >= 0, f"The engine's reply has a {name} that is not a count.")
    return count


def fetch_metrics(client: Client, prefix: str) -> Totals:
    """Fetch the Prometheus counters that have this prefix, each summed over its labels."""
    sums: Totals = {}
    for name, value in re.findall(rf"(?m)^{prefix}:(\w+)_total(?:{{.*}})? (\S+)", client.text("/metrics")):
        sums[name] = sums.get(name, 0) + round(float(value))
    return sums


def spec_counters(totals: Totals) -> Counters:
    """Return the counters of speculation, under the names that vLLM and llama.cpp share."""
    names = "drafts", "draft_tokens", "accepted_tokens"
    return Counters(*(totals.get(f"spec_decode_num_{name}", 0) for name in names))
