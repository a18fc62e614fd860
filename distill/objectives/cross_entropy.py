"""Computes the cross-entropy against the target's distributions together with its gradient, a few rows at a time.

Once a CPU multiplies in bf16, autograd's dozen passes over the logits cost as much as the head itself. Here each piece
stays in the processor's cache from its softmax to its gradient.
"""

from typing import Any

import torch
from torch import Tensor

_PIECE = 1 << 16  # Logits.


class SoftCrossEntropy(torch.autograd.Function):
    """Maps logits [n, vocabulary], distributions p [m, vocabulary] and each logit row's row of p to losses [n]."""

    @staticmethod
    def forward(context: Any, logits: Tensor, p: Tensor, rows: Tensor, temperature: float) -> Tensor:
        losses = p.new_empty(len(logits))
        context.slopes = torch.empty_like(logits)
        context.temperature = temperature
        size = max(1, _PIECE // logits.shape[1])
        pieces = (x.split(size) for x in (logits, rows, losses, context.slopes))
        for scores, teachers, loss, slope in zip(*pieces, strict=True):
            scores = scores.to(torch.float32, copy=True).mul_(1 / temperature)
            wanted = p.index_select(0, teachers)
            q = scores.softmax(-1)
            # The mass is 0 where p lies outside the draft's vocabulary.
            mass = wanted.sum(-1)
            log_sum = scores.amax(-1) - q.amax(-1).log()
            torch.sub(log_sum * mass, scores.mul_(wanted).sum(-1), out=loss)
            slope.copy_(q.mul_(mass[:, None]).sub_(wanted))
        return losses

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return context.slopes * (gradient[:, None] / context.temperature).to(context.slopes.dtype), None, None, None
