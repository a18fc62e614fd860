"""Decodes the same prompts in several ways, interleaved, so that a drifting machine slows all alike."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from distill.data.prompts import Prompt
from distill.drafters.base import Proposer, Shape
from distill.files import digest
from distill.progress import progress
from distill.runtime.graphs import Graphs
from distill.sampling import Sampler, Sampling
from distill.target import Target
from eval.decode import Decoded, decode

Arm = Callable[[Prompt, int], Decoded]  # Decodes a prompt, up to so many new tokens.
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

    def arm(self, draft: Proposer | None = None, depth: int = 0) -> Arm:
        """With no draft, the baseline: the same loop and kernels, and no feature capture."""

        def run(prompt: Prompt, max_new_tokens: int) -> Decoded:
            sampler = Sampler(self.sampling, int(digest([self.seed, prompt])[:15], 16), self.target.runtime.device)
            return decode(self.target, prompt, max_new_tokens, sampler, draft, Shape(depth, self.min_confidence))

        return run

    def count(self, arm: Arm, prompts: Sequence[Prompt], label: str) -> list[Decoded]:
        """Decode for the rounds alone, with no care for timing."""
        return [arm(prompt, self.max_new_tokens) for prompt in progress(label, prompts, leave=False, delay=2)]

    def time(self, arms: Mapping[Key, Arm], prompts: Sequence[Prompt], label: str) -> dict[Key, list[Decoded]]:
        keys = list(arms)
        runs: dict[Key, list[Decoded]] = {key: [] for key in keys}
        with progress(label, total=len(prompts) * len(keys)) as bar:
            for arm in arms.values():
                arm(prompts[0], min(_WARM_UP_TOKENS, self.max_new_tokens))
            for index, prompt in enumerate(prompts):
                turn = index % len(keys)  # Each arm takes each place in the order equally often.
                for key in keys[turn:] + keys[:turn]:
                    runs[key].append(self._warm(arms[key], prompt))
                    bar.update()
        return runs

    def _warm(self, arm: Arm, prompt: Prompt) -> Decoded:
        """A run that had to record a CUDA graph was still warming up, so it is repeated."""
        while True:
            recordings = Graphs.recordings
            run = arm(prompt, self.max_new_tokens)
            if Graphs.recordings == recordings:
                return run
