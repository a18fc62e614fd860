"""Computes the cross-entropy against the target's distributions, and its gradient, in the logits' own precision.

Once a CPU multiplies in bf16, autograd's dozen passes over the logits in fp32 cost as much as the head itself. Rounding
the probabilities changes them far less than the rounding of the logits already has.
"""

from typing import Any

import torch
from torch import Tensor


class SoftCrossEntropy(torch.autograd.Function):
    """Maps logits [n, vocabulary], distributions p [m, vocabulary] and each logit row's row of p to losses [n].

    `likeliest` [n] is the argmax of the logits. A row of p may be all zeros, and then teaches nothing.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, likeliest: Tensor, p: Tensor, rows: Tensor, temperature: float) -> Tensor:
        best = likeliest[:, None]
        # The scores that matter are then near 0, where bf16 is finest.
        scores = torch.add(logits.gather(1, best) / -temperature, logits, alpha=1 / temperature)
        q = scores.softmax(-1)
        log_sum = scores.gather(1, best).float() - q.gather(1, best).float().log()
        mass = p.sum(-1)[rows]
        wanted = p.to(logits.dtype).index_select(0, rows)
        context.save_for_backward(q.sub_(wanted), mass / temperature)
        return log_sum[:, 0] * mass - scores.mul_(wanted).sum(-1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None, None]:
        slopes, factor = context.saved_tensors
        return slopes * (gradient * factor)[:, None].to(slopes.dtype), None, None, None, None
