"""Decodes the same prompts in several ways, interleaved, so that a drifting machine slows all alike."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from distill.data.conversation import Conversation, Prompt
from distill.data.render import Renderer
from distill.drafters.base import Proposer
from distill.files import digest
from distill.progress import progress
from distill.proposal import Shape
from distill.runtime.graphs import Graphs
from distill.sampling import Sampler, Sampling
from distill.target import Target
from eval.decode import Decoded, Verifier, decode
from eval.verify import verify, verify_block

Arm = Callable[[Prompt, int], Decoded]  # Decodes a prompt, up to so many new tokens.
Prompts = Sequence[Conversation] | Sequence[Prompt]
Key = TypeVar("Key", bound=Hashable)

_WARM_UP_TOKENS = 10


@dataclass(frozen=True)
class Bench:
    """What all arms of a measurement share."""

    target: Target
    sampling: Sampling
    max_new_tokens: int
    seed: int = 0
    min_confidence: float = 0.0
    block_verification: bool = False
    renderer: Renderer | None = None  # Of the later turns of a conversation.

    def arm(self, draft: Proposer | None = None, depth: int = 0, nodes: int = 0) -> Arm:
        """With no draft, the baseline: the same loop and kernels, and no feature capture."""

        def run(prompt: Prompt, max_new_tokens: int) -> Decoded:
            shape = Shape(depth, self.min_confidence, nodes)
            return decode(self.target, prompt, max_new_tokens, self.sampler(prompt), draft, shape, self.verifier)

        return run

    def sampler(self, prompt: Prompt) -> Sampler:
        return Sampler(self.sampling, int(digest([self.seed, prompt])[:15], 16), self.target.runtime.device)

    @property
    def verifier(self) -> Verifier:
        return verify_block if self.block_verification else verify

    def count(self, arm: Arm, prompts: Prompts, label: str) -> list[Decoded]:
        """Decode for the rounds alone, with no care for timing."""
        runs: list[Decoded] = []
        for prompt, place in self._turns(prompts, runs, label, leave=False, delay=2):
            runs.append(replace(arm(prompt, self.max_new_tokens), **place))
        return runs

    def time(self, arms: Mapping[Key, Arm], prompts: Prompts, label: str) -> dict[Key, list[Decoded]]:
        """Every arm continues a conversation from the first arm's reply, which keeps their prompts equal."""
        keys = list(arms)
        runs: dict[Key, list[Decoded]] = {key: [] for key in keys}
        for index, (prompt, place) in enumerate(self._turns(prompts, runs[keys[0]], label)):
            for arm in arms.values() if index == 0 else ():
                arm(prompt, min(_WARM_UP_TOKENS, self.max_new_tokens))
            first = index % len(keys)  # Each arm takes each place in the order equally often.
            for key in keys[first:] + keys[:first]:
                runs[key].append(replace(self._warm(arms[key], prompt), **place))
        return self.target.agreed(runs)

    def _turns(
        self, prompts: Prompts, runs: list[Decoded], label: str, **bar: Any
    ) -> Iterator[tuple[Prompt, dict[str, Any]]]:
        """Each turn's prompt, and where it belongs. The caller appends its reply to `runs` before asking again."""
        for number, given in enumerate(progress(label, prompts, **bar)):
            conversation, turn = given if isinstance(given, Conversation) else Conversation(given), 0
            place = {"conversation": number, "category": conversation.category, "source": conversation.source}
            while True:
                yield conversation.prompt, place | {"turn": turn}
                if not (following := self.renderer and self.renderer.follow(conversation, runs[-1].output_ids)):
                    break
                conversation, turn = following, turn + 1

    def _warm(self, arm: Arm, prompt: Prompt) -> Decoded:
        """A run that had to record a CUDA graph was still warming up, so it is repeated."""
        while True:
            recordings = Graphs.recordings
            run = arm(prompt, self.max_new_tokens)
            if Graphs.recordings == recordings:
                return run
