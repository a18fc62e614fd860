"""Provides oneDNN's packed linear layer, for `runtime.kernels=onednn`. It serves machines with no C++ compiler."""

import functools

import torch
from torch import Tensor, nn


class OneDnnLinear(nn.Module):
    """Runs a linear layer for inference, on a weight that is packed once."""

    def __init__(self, layer: nn.Linear) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 8)
        self.offset = None if layer.bias is None else layer.bias.detach()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x.contiguous(), self.packed, self.offset, "none", [], "")


@functools.cache
def has_onednn() -> bool:
    """Return whether oneDNN's packed linear operators work. They are private to torch, so this tries them."""
    try:
        layer = nn.Linear(16, 16, device="meta")
        layer.weight = nn.Parameter(torch.eye(16))
        layer.bias = nn.Parameter(torch.ones(16))
        x = torch.ones(2, 16)
        return torch.equal(OneDnnLinear(layer)(x), x + 1)
    except (AttributeError, RuntimeError, TypeError):
        return False
