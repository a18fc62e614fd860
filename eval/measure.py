"""Decodes the same prompts in several ways, interleaved, so that a drifting machine slows all alike."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distill import Prompt, Sampler, Sampling, digest
from distill.data import Conversation, Renderer
from distill.drafters import DEFAULT_DEPTH, Proposer, Shape
from distill.progress import progress
from distill.runtime.graphs import Graphs
from distill.targets import Target
from eval.decode import Decoded, Verifier, decode
from eval.verify import verify, verify_block

Decoder = Callable[[Prompt, int], Decoded]  # Decodes a prompt, up to so many new tokens.
Prompts = Sequence[Conversation] | Sequence[Prompt]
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

    def decoder(self, draft: Proposer | None = None, depth: int = DEFAULT_DEPTH, nodes: int = 0) -> Decoder:
        """Return a decoder for the draft. With none, it is the baseline: the same loop and kernels, and no taps."""

        def run(prompt: Prompt, max_new_tokens: int) -> Decoded:
            shape = Shape(depth, self.min_confidence, nodes)
            sampler = self.sampler(prompt)
            return decode(
                self.target, prompt, max_new_tokens, sampler=sampler, draft=draft, shape=shape, verifier=self.verifier
            )

        return run

    def sampler(self, prompt: Prompt) -> Sampler:
        return Sampler(self.sampling, int(digest([self.seed, prompt])[:15], 16), self.target.runtime.device)

    @property
    def verifier(self) -> Verifier:
        return verify_block if self.block_verification else verify

    def count(self, decoder: Decoder, prompts: Prompts, label: str) -> list[Decoded]:
        """Decode every prompt to count its rounds. There is no warm-up, so the timings are not reliable."""
        runs: list[Decoded] = []
        for prompt, labels in self._turns(prompts, runs, label, leave=False, delay=2):
            runs.append(replace(decoder(prompt, self.max_new_tokens), **labels))
        return runs

    def time(self, decoders: Mapping[Key, Decoder], prompts: Prompts, label: str) -> dict[Key, list[Decoded]]:
        """Time the decoders, interleaved. Later turns follow the first decoder's reply, so all get equal prompts."""
        keys = list(decoders)
        runs: dict[Key, list[Decoded]] = {key: [] for key in keys}
        for index, (prompt, labels) in enumerate(self._turns(prompts, runs[keys[0]], label)):
            if index == 0:
                for decoder in decoders.values():
                    decoder(prompt, min(_WARM_UP_TOKENS, self.max_new_tokens))
            first = index % len(keys)  # Each decoder takes each place in the order equally often.
            for key in keys[first:] + keys[:first]:
                runs[key].append(replace(self._decode_warm(decoders[key], prompt), **labels))
        return self.target.broadcast(runs)

    def _turns(
        self, prompts: Prompts, runs: list[Decoded], label: str, **bar: Any
    ) -> Iterator[tuple[Prompt, dict[str, Any]]]:
        """Yield each turn's prompt and labels. The caller must append its reply to `runs` before taking the next."""
        for number, given in enumerate(progress(label, prompts, **bar)):
            conversation = given if isinstance(given, Conversation) else Conversation(given)
            turn = 0
            labels = {
                "category": conversation.category,
                "source": conversation.source,
                "weight": conversation.weight,
                "conversation": number if conversation.group is None else conversation.group,
            }
            while True:
                yield conversation.prompt, labels | {"turn": turn}
                following = self.renderer and self.renderer.follow(conversation, runs[-1].output_ids)
                if not following:
                    break
                conversation = following
                turn += 1

    def _decode_warm(self, decoder: Decoder, prompt: Prompt) -> Decoded:
        """Decode a prompt, and repeat that while a run records a CUDA graph, since such a run is still warming up."""
        while True:
            recordings = Graphs.recordings
            run = decoder(prompt, self.max_new_tokens)
            if Graphs.recordings == recordings:
                return run
