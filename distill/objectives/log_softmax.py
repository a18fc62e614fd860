"""Computes a few columns of a log-softmax, and their gradient, in the fewest passes over the logits."""

from typing import Any

import torch
from torch import Tensor

from distill import argmax


class LogSoftmaxAt(torch.autograd.Function):
    """Maps logits [..., vocabulary] and tokens [..., few] to those tokens' log-probabilities, in fp32.

    Of a row's tokens, only the first may occur again.
    """

    @staticmethod
    def forward(context: Any, logits: Tensor, tokens: Tensor, temperature: float) -> Tensor:
        # A factor that has a dimension makes the product fp32, which saves the pass of a cast.
        scores = logits * torch.full((1,), 1 / temperature, device=logits.device)
        q = scores.softmax(-1)
        likeliest = argmax(logits)[..., None]  # Another token's probability could round to 0.
        log_sum = scores.gather(-1, likeliest) - q.gather(-1, likeliest).log()
        context.save_for_backward(q, tokens)
        context.temperature = temperature
        context.dtype = logits.dtype
        return scores.gather(-1, tokens) - log_sum

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        q, tokens = context.saved_tensors
        gradient = gradient / context.temperature
        factor = -gradient.sum(-1, keepdim=True)
        slopes = torch.mul(q, factor, out=torch.empty_like(q, dtype=context.dtype))
        # At the tokens the two terms nearly cancel, so they are added in fp32 and then written over the rounded one.
        is_first = tokens == tokens[..., :1]
        own = torch.where(is_first, (gradient * is_first).sum(-1, keepdim=True), gradient)
        return slopes.scatter_(-1, tokens, own.addcmul(q.gather(-1, tokens), factor).to(context.dtype)), None, None
