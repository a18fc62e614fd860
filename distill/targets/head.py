"""Lets a draft use the target's output head, on all or some of its tokens."""

import copy
from collections.abc import Callable
from typing import Any, Self

import torch.nn.functional as F
from torch import Tensor, nn

from distill.runtime.fused import use_fast_kernels


def linear_of(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    """Wrap a weight and a bias in a frozen linear layer, without copying them."""
    layer = nn.Linear(weight.shape[1], len(weight), bias=False, device="meta")
    layer.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        layer.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return layer


class FrozenHead:
    """Applies a fixed head that gradients pass through. It is no module, so a draft neither trains nor saves it."""

    def __init__(self, weight: Tensor, kernels: str, packed: Callable[[Tensor], Tensor] | None = None) -> None:
        self.weight = weight.detach()
        self._kernels = kernels
        self._packed = packed
        self._apply: Callable[[Tensor], Tensor] | None = None

    def __call__(self, states: Tensor) -> Tensor:
        states = states.to(self.weight.dtype)
        return F.linear(states, self.weight) if self._apply is None else self._apply(states)

    def prepare_for_inference(self) -> Self:
        """Return an inference-only copy, which reuses the target's own head where it has the same rows."""
        head = copy.copy(self)
        head._apply = self._packed or use_fast_kernels(linear_of(self.weight), self._kernels)
        return head

    def replaced(self, weight: Tensor) -> "FrozenHead":
        return FrozenHead(weight.to(self.weight), self._kernels)

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self
