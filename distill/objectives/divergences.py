"""Defines the objectives that compare the draft's distribution q with the target's p, position by position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distill.objectives.base import TINY, Chunk, Objective


def forward_kl(chunk: Chunk) -> Tensor:
    return chunk.cross_entropy - chunk.entropy


@dataclass
class ForwardKl(Objective):
    """Minimises KL(p || q)."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return chunk.weighted(forward_kl(chunk))


@dataclass
class ReverseKl(Objective):
    """Minimises KL(q || p). Where top-k or top-p cut p to zero, a floor keeps it finite."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return chunk.weighted((chunk.q * (chunk.log_q - chunk.p.clamp(min=TINY).log())).sum(-1))


@dataclass
class JensenShannon(Objective):
    """Minimises the Jensen-Shannon divergence."""

    def __call__(self, chunk: Chunk) -> Tensor:
        log_middle = ((chunk.p + chunk.q) / 2).clamp(min=TINY).log()
        both = (chunk.q * (chunk.log_q - log_middle) - chunk.p * log_middle).sum(-1) - chunk.entropy
        return chunk.weighted(both / 2)


@dataclass
class CrossEntropy(Objective):
    """Minimises the cross-entropy of the reply's own token, wherever the draft's vocabulary has that token."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return chunk.weighted(torch.where(chunk.labels >= 0, -chunk.label_log_q, 0))
