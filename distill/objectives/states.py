"""Defines a loss on the state that the draft's head reads, which tells a small draft more than the logits do."""

from dataclasses import dataclass
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.drafters import Corpus

_DOCUMENTS = 16


@dataclass(frozen=True)
class StateLoss:
    """Scores the cosine distance to the target's final state, leaving out the direction that all such states share."""

    weight: float
    shared: Tensor  # [hidden], of length 1

    @classmethod
    def fit(cls, weight: float, corpus: Corpus) -> Self:
        sums = [corpus.features([document]).final.float().sum(0) for document in corpus.documents[:_DOCUMENTS]]
        return cls(weight, F.normalize(torch.stack(sums).sum(0), dim=0))

    def __call__(self, states: Tensor, final: Tensor, rows: Tensor) -> Tensor:
        """Compare states [..., hidden] with the `rows` [...] of the target's `final` states, and return [...]."""
        return self.weight * (1 - (self._direction(states) * self._direction(final)[rows]).sum(-1))

    def _direction(self, states: Tensor) -> Tensor:
        states = states.float()
        return F.normalize(states - (states * self.shared).sum(-1, True) * self.shared, dim=-1)
