"""Implements the walk: a block is drafted in one pass, and then its tokens are picked from left to right.

Each slot may propose only its top few tokens, its *candidates*, which are scored again once the token before them is
known. The objective trains the slots' own logits, as in DFlash, and a cross-entropy among the candidates trains the
second score.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence

from torch import Tensor

from distill.drafters.block.model import Block
from distill.drafters.block.walk_config import WalkLayout
from distill.drafters.proposal import Reader


class WalkingBlock(Block):
    """A block drafter with a second score, which a family defines by `prepare_scores` and `scores`."""

    layout: WalkLayout
    forces_label = False  # Whether, in training, a label that is no candidate takes the last one's place.

    @abstractmethod
    def prepare_scores(self, states: Tensor, candidates: Tensor, logits: Tensor) -> Sequence[Tensor]:
        """Compute all of the second score that does not depend on the previous token, as tensors [..., *].

        `candidates` [..., top_k] index the draft's vocabulary, and `logits` [..., top_k] are their own.
        """

    @abstractmethod
    def scores(self, prepared: Sequence[Tensor], previous_tokens: Tensor) -> Tensor:
        """Return the candidates' scores [..., top_k] in fp32, after `previous_tokens` [...] given as target ids."""

    def own_logits(self, states: Tensor) -> Tensor:
        """Return the slots' logits [..., draft vocabulary], which no drafted token has changed."""
        return self.head(self.head_input(states))

    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        return self._spread(self._candidates(states, self.own_logits(states)), previous_tokens)

    def training_logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        return self.own_logits(states)

    def extra_loss(
        self, states: Tensor, previous_tokens: Tensor, logits: Tensor, labels: Tensor, temperature: float
    ) -> Tensor:
        """Return the cross-entropy [...] of each label among the candidates, or 0 where it is not one of them."""
        candidates, *prepared = self._candidates(states, logits, labels if self.forces_label else None)
        log_q = (self.scores(prepared, previous_tokens) / temperature).log_softmax(-1)
        return -(log_q * (candidates == labels[..., None])).sum(-1)

    def reader(self, states: Tensor) -> Reader:
        # The candidates depend on no drafted token, so one search serves every branch.
        slots = list(zip(*self._candidates(states, self.own_logits(states)), strict=True))
        return lambda level: self._spread(slots[level.depth], level.tokens)

    def _candidates(self, states: Tensor, logits: Tensor, forced: Tensor | None = None) -> Sequence[Tensor]:
        """Return the top tokens of logits [..., draft vocabulary], followed by what `scores` needs of them."""
        candidates = logits.detach().topk(self.layout.sizes.top_k).indices
        if forced is not None:
            is_kept = (candidates == forced[..., None]).any(-1) | (forced < 0)
            candidates[..., -1] = candidates[..., -1].where(is_kept, forced)
        return candidates, *self.prepare_scores(states, candidates, logits.gather(-1, candidates))

    def _spread(self, slots: Sequence[Tensor], previous_tokens: Tensor) -> Tensor:
        """Spread the scores of `_candidates` to logits [..., draft vocabulary], in which no other token is possible."""
        candidates, *prepared = slots
        scores = self.scores(prepared, previous_tokens)
        logits = scores.new_full((*scores.shape[:-1], len(self.vocabulary)), -math.inf)
        return logits.scatter_(-1, candidates.expand_as(scores), scores)
