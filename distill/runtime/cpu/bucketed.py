"""Runs the linear layers of a training pass in bf16 on a CPU, at few distinct shapes.

oneDNN compiles a kernel for each new shape, which with AMX takes longer than the product itself, and every micro-batch
has another number of rows. So the rows are padded to a multiple of `_BUCKET`.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_BUCKET = 128


def bucketed_forwards(module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a `forward` that pads its input for each of the module's linear layers. They serve for one pass."""
    products = _Products()
    return {layer: functools.partial(products, layer) for layer in module.modules() if type(layer) is nn.Linear}


class _Products:
    """Applies linear layers, and rounds only once what autocast would round at every call."""

    def __init__(self) -> None:
        self._frozen: dict[nn.Linear, Tensor] = {}
        self._input: Tensor | None = None  # Queries, keys and values read the same input, as do both gates.

    def __call__(self, layer: nn.Linear, x: Tensor) -> Tensor:
        rows = x.shape[:-1].numel()
        weight = layer.weight
        if x is not self._input:
            self._input = x
            self._padded = _Pad.apply(x.reshape(rows, -1))
        if not weight.requires_grad and layer not in self._frozen:
            self._frozen[layer] = weight.bfloat16()
        y = F.linear(self._padded, self._frozen.get(layer, weight), layer.bias)
        return (y if len(y) == rows else y[:rows]).view(*x.shape[:-1], -1)


class _Pad(torch.autograd.Function):
    """Rounds x [rows, width] to bf16 and pads its rows with zeros, in one pass."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        context.rows = len(x)
        padded = x.new_empty(len(x) + -len(x) % _BUCKET, x.shape[1], dtype=torch.bfloat16)
        padded[: len(x)] = x
        padded[len(x) :] = 0
        return padded

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient[: context.rows]
