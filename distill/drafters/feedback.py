"""Serves drafts that read the target's features at depth 0, and their own output at each later depth.

Such a draft has to end its training as deep as it decodes.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from distill import Sampler, require
from distill.drafters.proposal import Level, Proposal, Shape

DEEP_SHARE = 0.3  # The default of `drafter.deep_share`.


def require_deepening(depth: int, final_depth: int | None, deep_share: float) -> None:
    require(0 <= deep_share <= 1, f"drafter.deep_share is {deep_share}; use a value from 0 to 1.")
    is_deeper = final_depth is None or final_depth >= depth
    require(is_deeper, f"drafter.final_depth is {final_depth}; use drafter.depth ({depth}) or more.")


class FeedbackDrafting:
    """Drafts for one sequence. Rows from the target's features stay cached; the next round overwrites guessed ones.

    The draft has one layer. Its `from_taps` and `from_hidden` each take a step, tokens [1, width] and the features or
    states before them, and give a tuple of the new states.
    """

    def __init__(self, draft: Any, tokens: Sequence[int], features: Tensor) -> None:
        self.draft = draft
        self.cache = draft.caches.lend(self)
        self.length = 0
        # Rows that the cache does not hold yet.
        self.tokens = list(tokens[1:])
        self.taps = features
        self.catch_up()

    def catch_up(self) -> None:
        if len(self.tokens) > 1:
            self._read(len(self.tokens) - 1, only_stores=True)

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        anchor = self.tokens[-1]
        hidden = self._read(len(self.tokens))[:, -1:]

        def logits_at(level: Level) -> Tensor:
            nonlocal hidden
            if level.depth:
                (hidden,) = self.cache.run(
                    self.draft.from_hidden,
                    level.tokens[None],
                    hidden[:, level.parents],
                    start=[self.length + level.offset],
                    visible=level.visible,
                )
            return self.draft.logits(hidden[0], level.tokens)

        return self.draft.grow(anchor, shape, sampler, logits_at=logits_at)

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        self.tokens = [*self.tokens, *tokens]
        self.taps = torch.cat([self.taps, features])

    def _read(self, count: int, only_stores: bool = False) -> Tensor:
        tokens = torch.tensor([self.tokens[:count]], device=self.taps.device)
        taps = self.taps[None, :count]
        (hidden,) = self.cache.run(self.draft.from_taps, tokens, taps, start=[self.length], only_stores=only_stores)
        self.tokens = self.tokens[count:]
        self.taps = self.taps[count:]
        self.length += count
        return hidden
