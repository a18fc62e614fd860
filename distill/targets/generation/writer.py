"""Provides the writer of replies, which chooses the way that suits the target."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from distill import Prompt, terms_of
from distill.targets.generation.base import BaseWriter, Reply, ReplyRow, random_stream
from distill.targets.generation.continuous import ContinuousBatch
from distill.targets.generation.waves import write_in_waves


@dataclass
class ReplyWriter(BaseWriter):
    """Writes the target's replies to many prompts at once."""

    @property
    def setting(self) -> dict[str, Any]:
        """Return everything that a reply depends on, besides its prompt's ids."""
        setting = {
            "weights": self.target.pretrained.fingerprint,
            "dtype": str(self.target.runtime.dtype),
            "stop_tokens": sorted(self.target.stop_tokens | self.stops),
            "max_new_tokens": self.max_new_tokens,
            "sampling": None if self.sampling.greedy else asdict(self.sampling) | {"seed": self.seed},
        }
        if self.target.products:
            setting["products"] = self.target.products
        return setting

    def write(self, prompts: Sequence[Prompt], after_step: Callable[[], None] = lambda: None) -> Iterator[Reply]:
        """Yield each reply as it ends. `after_step` is called after every pass of the target."""
        repeats = Counter[Prompt]()
        by_adapter = defaultdict[str | None, list[ReplyRow]](list)  # A pass has one adapter.
        for prompt in prompts:
            repeats[prompt] += 1
            stream = random_stream(self.seed, prompt, repeats[prompt])
            row = ReplyRow(prompt, stream, trunk=self.trunks.get(prompt), is_turn=prompt in self.trunks)
            by_adapter[terms_of(prompt).adapter].append(row)
        for rows in by_adapter.values():
            if self.target.is_general:
                yield from write_in_waves(self, rows, after_step)
            else:
                yield from ContinuousBatch(self, rows).write(after_step)
