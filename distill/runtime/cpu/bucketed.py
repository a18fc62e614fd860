"""Runs the linear layers of a training pass in bf16 on a CPU, at few distinct shapes.

oneDNN compiles a kernel for each new shape, which with AMX takes longer than the product itself, and every micro-batch
has another number of rows. So the rows are padded to a multiple of `_BUCKET`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from distill.runtime.mixed import RoundedOnce

_BUCKET = 128


def bucketed_forwards(module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a `forward` that pads its input for each of the module's linear layers. They serve for one pass."""
    return RoundedOnce(_Pad.apply).forwards(module)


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
