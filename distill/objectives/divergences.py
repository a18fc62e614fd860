"""Objectives that compare two distributions, position by position."""

from dataclasses import dataclass

import torch
from torch import Tensor

from distill.objectives.base import Chunk, Objective


def forward_kl(chunk: Chunk) -> Tensor:
    return -(chunk.p * chunk.log_q).sum(-1) - chunk.entropy


@dataclass
class ForwardKl(Objective):
    """KL(p || q)."""

    def __call__(self, chunk: Chunk) -> Tensor:
        return torch.sum(forward_kl(chunk) * chunk.weights)
