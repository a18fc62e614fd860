"""Attends in bf16 on a CPU, by plain matrix products.

torch's fused kernel multiplies bf16 in small tiles, and is slower with it than with fp32. Whole products run near the
processor's full rate, which more than repays writing the scores out.
"""

from typing import Any

import torch
from torch import Tensor

from distill.runtime.attention import Layer, Mask

KEPT_KEYS = 768  # With more, the weights would outweigh all other activations, so they are computed again.
HIDDEN = -1e30  # Not minus infinity, since a query that is padding may see nothing.


def is_scored(layer: Layer, values: Tensor) -> bool:
    """Return whether `scored_attention` is the kernel for a layer with such values."""
    return values.is_cpu and values.dtype == torch.bfloat16 and layer.softcap is None and layer.sinks is None


def scored_attention(layer: Layer, queries: Tensor, keys: Tensor, *, values: Tensor, mask: Mask) -> Tensor:
    """Compute what `masked_attention` does."""
    rows, heads, width, dim = queries.shape
    kv_heads = keys.shape[1]
    bias = mask.bias(heads // kv_heads, values.dtype, hidden=HIDDEN)
    matrices = (x.reshape(rows * kv_heads, -1, x.shape[-1]).contiguous() for x in (queries, keys, values))
    return _Attention.apply(*matrices, bias, layer.scale or dim**-0.5).view(rows, heads, width, -1)


def _weights(queries: Tensor, keys: Tensor, bias: Tensor, *, scale: float) -> Tensor:
    scores = queries.new_empty(*queries.shape[:2], keys.shape[1])
    scores.unflatten(0, (len(bias), -1)).copy_(bias)
    return scores.baddbmm_(queries, keys.mT, alpha=scale).softmax(-1)


class _Attention(torch.autograd.Function):
    """Attends from queries [rows * kv_heads, width, dim], under a bias [rows, 1, width, length]."""

    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor, scale: float) -> Tensor:
        weights = _weights(queries, keys, bias, scale=scale)
        context.save_for_backward(queries, keys, values, bias, weights if keys.shape[1] <= KEPT_KEYS else None)
        context.scale = scale
        return weights @ values

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor, Tensor, None, None]:
        queries, keys, values, bias, weights = context.saved_tensors
        if weights is None:
            weights = _weights(queries, keys, bias, scale=context.scale)
        gradient = gradient.contiguous()
        slopes = torch.ops.aten._softmax_backward_data((gradient * context.scale) @ values.mT, weights, -1, keys.dtype)
        return slopes @ keys, slopes.mT @ queries, weights.mT @ gradient, None, None
