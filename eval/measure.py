"""Decodes the same prompts in several ways, interleaved, so that a drifting machine slows all alike."""

import itertools
from collections import deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distill import Prompt, Sampler, Sampling, digest, shared_length
from distill.data import Conversation, Renderer
from distill.drafters import DEFAULT_DEPTH, Proposer, Shape
from distill.prefixes import LEAST_STRETCH
from distill.progress import progress
from distill.runtime.graphs import Graphs
from distill.targets import Target
from distill.targets.warm import WarmPrefixes
from eval.decode import Decoded, Verifier, WarmStart, decode
from eval.verify import verify, verify_block

# Decodes a prompt, up to so many new tokens. The last number is the length of the prefix that the prompt shares.
Decoder = Callable[[Prompt, int, int], Decoded]
Prompts = Sequence[Conversation] | Sequence[Prompt]
Timed = list[list[Decoded]]  # One prompt's runs: for each decoder, those of its turns.
Key = TypeVar("Key", bound=Hashable)

_WARM_UP_TOKENS = 10


@dataclass(frozen=True)
class Bench:
    """Holds the target and settings that all decoders of a measurement share, and runs those decoders on prompts."""

    target: Target
    sampling: Sampling
    max_new_tokens: int
    seed: int = 0
    min_confidence: float = 0.0
    block_verification: bool = False
    renderer: Renderer | None = None  # Renders the later turns of a conversation.
    prefixes: WarmPrefixes | None = None  # None leaves shared prefixes cold.

    def decoder(self, draft: Proposer | None = None, depth: int = DEFAULT_DEPTH, nodes: int = 0) -> Decoder:
        """Return a decoder for the draft. With none, it is the baseline: the same loop and kernels, and no taps."""

        def run(prompt: Prompt, max_new_tokens: int, prefix: int = 0) -> Decoded:
            return decode(
                self.target,
                prompt,
                max_new_tokens,
                sampler=self.sampler(prompt),
                draft=draft,
                shape=Shape(depth, self.min_confidence, nodes),
                verifier=self.verifier,
                warm=self.warm_start(prefix),
            )

        return run

    def warm_start(self, prefix: int) -> WarmStart | None:
        """Return how to start a prompt that shares so many tokens."""
        return WarmStart(self.prefixes, prefix) if self.prefixes and prefix >= LEAST_STRETCH else None

    def sampler(self, prompt: Prompt) -> Sampler:
        return Sampler(self.sampling, int(digest([self.seed, prompt])[:15], 16), self.target.runtime.device)

    @property
    def verifier(self) -> Verifier:
        return verify_block if self.block_verification else verify

    def count(self, decoder: Decoder, prompts: Prompts, label: str) -> list[Decoded]:
        """Decode every prompt to count its rounds. There is no warm-up, so the timings are not reliable."""
        runs: list[Decoded] = []
        for number, given in enumerate(progress(label, prompts, leave=False, delay=2)):
            for prompt, labels in self._turns(given, number, runs):
                runs.append(replace(decoder(prompt, self.max_new_tokens, labels["prefix_tokens"]), **labels))
        return runs

    def time(self, decoders: Mapping[Key, Decoder], prompts: Prompts, label: str) -> dict[Key, list[Decoded]]:
        """Time the decoders on all the prompts, and return each decoder's runs."""
        timed = self.time_each(list(decoders.values()), dict(enumerate(prompts)), label)
        return join_runs(list(decoders), [runs for _, runs in timed])

    def time_each(
        self, decoders: Sequence[Decoder], prompts: Mapping[int, Conversation | Prompt], label: str
    ) -> Iterator[tuple[int, Timed]]:
        """Time the decoders, interleaved, and yield each prompt's number and runs as soon as it is finished.

        Later turns follow the first decoder's reply, so all get equal prompts.
        """
        order = deque(range(len(decoders)))
        order.rotate(-min(prompts, default=0))  # Ranks that share a test do not all begin with the same.
        is_warm = False
        for number, given in progress(label, prompts.items()):
            runs: Timed = [[] for _ in decoders]
            for prompt, labels in self._turns(given, number, runs[0]):
                prefix = labels["prefix_tokens"]
                if not is_warm:
                    self._warm_up(decoders, prompt, prefix)
                    is_warm = True
                for place in order:
                    runs[place].append(replace(self._decode_warm(decoders[place], prompt, prefix), **labels))
                order.rotate(-1)  # Each decoder takes each place in the order equally often.
            yield number, self.target.broadcast(runs)

    def _warm_up(self, decoders: Sequence[Decoder], prompt: Prompt, prefix: int) -> None:
        tokens = min(_WARM_UP_TOKENS, self.max_new_tokens)
        warm = self.warm_start(prefix)
        if warm and prompt[:prefix] not in warm.prefixes:  # Its reading is timed, and must not be the first so wide.
            decoders[0](prompt, 1, 0)
        for decoder in decoders:
            decoder(prompt, tokens, prefix)

    def _turns(
        self, given: Conversation | Prompt, number: int, runs: list[Decoded]
    ) -> Iterator[tuple[Prompt, dict[str, Any]]]:
        """Yield each turn's prompt and labels. The caller must append its reply to `runs` before taking the next."""
        conversation = given if isinstance(given, Conversation) else Conversation(given)
        labels = {
            "category": conversation.category,
            "source": conversation.source,
            "weight": conversation.weight,
            "conversation": number if conversation.group is None else conversation.group,
        }
        prefix = conversation.prompt[: conversation.prefix]
        for turn in itertools.count():
            shared = shared_length(prefix, conversation.prompt[:-1])  # A template may rewrite it for a later turn.
            yield conversation.prompt, labels | {"turn": turn, "prefix_tokens": shared}
            following = self.renderer and self.renderer.follow(conversation, runs[-1].output_ids)
            if not following:
                return
            conversation = following

    def _decode_warm(self, decoder: Decoder, prompt: Prompt, prefix: int) -> Decoded:
        """Decode a prompt, and repeat that while a run records a CUDA graph, since such a run is still warming up."""
        while True:
            recordings = Graphs.recordings
            run = decoder(prompt, self.max_new_tokens, prefix)
            if Graphs.recordings == recordings:
                return run


def join_runs(keys: Sequence[Key], timed: Sequence[Timed]) -> dict[Key, list[Decoded]]:
    """Return the runs of several prompts by the keys of their decoders."""
    return {key: [run for runs in timed for run in runs[place]] for place, key in enumerate(keys)}
