"""Defines a loss on the state that the draft's head reads, which tells a small draft more than the logits do."""

from dataclasses import dataclass
from typing import Any, Self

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
        wanted = F.embedding(rows, F.normalize(_without(final, self.shared), dim=-1))
        return self.weight * (1 - _Cosine.apply(states, wanted, self.shared))


def _without(states: Tensor, shared: Tensor) -> Tensor:
    states = states.float()
    return states.addcmul((states * shared).sum(-1, True), shared, value=-1)


class _Cosine(torch.autograd.Function):
    """Gives the cosine of states, less their part along `shared`, with vectors of length 1 that have no such part."""

    @staticmethod
    def forward(context: Any, states: Tensor, wanted: Tensor, shared: Tensor) -> Tensor:
        own = _without(states, shared)
        length = own.norm(dim=-1, keepdim=True).clamp(min=1e-12)
        cosine = (own * wanted).sum(-1, True) / length
        context.save_for_backward(wanted.addcmul(own, cosine / length, value=-1), length)
        return cosine[..., 0]

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        slopes, length = context.saved_tensors
        return slopes * (gradient[..., None] / length), None, None
