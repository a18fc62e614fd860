"""What an engine did with some requests, and the rounds that its counters come to."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from distill.data.conversation import Prompt


class Counters(NamedTuple):
    steps: int = 0  # Verifications, as the engine counts them; 0 if it does not.
    proposed: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Wave:
    """Some requests, served together."""

    prompts: Sequence[Prompt]
    outputs: list[list[int]]
    seconds: float
    counters: Counters

    @property
    def tokens(self) -> int:
        return sum(map(len, self.outputs))

    @property
    def emitted(self) -> int:
        """By rounds: the prefill's token is in none."""
        return self.tokens - len(self.outputs)

    @property
    def rounds(self) -> int:
        """Engines leave out a round with no draft, and may count accepted tokens past the reply's end.

        The first spoils their count of steps, and the second the count that the tokens imply. Both err low.
        """
        return max(self.counters.steps, self.emitted - self.counters.accepted)
