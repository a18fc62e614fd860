"""Provides an inference-only linear layer whose weights are laid out once for the compiled kernels.

Stock `F.linear` repacks its weight on every call with more than one row, so verifying a few tokens
costs several times as much as decoding one, and speculation loses.
"""

import contextlib
import copy
import mmap
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.runtime.cpu import compiled
from distill.runtime.cpu.compiled import LANES, PANEL
from distill.runtime.cpu.int16 import Rounded

_HUGE_PAGE = 2 << 20


class CompiledLinear(nn.Module):
    """Runs linear layers that share an input as one. Outputs are side by side, or silu(first) * second if `gated`."""

    def __init__(self, *layers: nn.Linear, gated: bool = False) -> None:
        super().__init__()
        self.gated = gated
        self.inputs = layers[0].in_features
        self.outputs = layers[0].out_features if gated else sum(layer.out_features for layer in layers)
        self.panels = self._pack([layer.weight for layer in layers])
        self.offset = None
        if any(layer.bias is not None for layer in layers):
            biases = [torch.zeros(layer.out_features) if layer.bias is None else layer.bias for layer in layers]
            self.offset = self._pack([bias[:, None] for bias in biases])
        self.matrix = compiled.Matrix(
            panels=address(self.panels),
            bias=address(self.offset),
            inputs=self.inputs,
            outputs=self.outputs,
            gated=gated,
        )

    @torch.no_grad()
    def _pack(self, weights: list[Tensor]) -> Tensor:
        """Pack weights, each [outputs, inputs], into the kernel's layout [panels, inputs, PANEL]."""
        if self.gated:
            panels = torch.cat([_groups(weight, LANES) for weight in weights], dim=1)
        else:
            panels = _groups(torch.cat(weights) if len(weights) > 1 else weights[0], PANEL)
        return _copy_to_huge_pages(panels.transpose(1, 2))

    def rounded(self, products: str) -> Self:
        """Return a copy that multiplies in bf16 or int16. Its panels are [panels, pairs of inputs, PANEL, 2]."""
        layer = copy.copy(self)
        layer.matrix = compiled.Matrix.from_buffer_copy(self.matrix)
        if products == "int16":
            whole = Rounded(self.panels.transpose(1, 2).flatten(0, 1))
            panels = whole.panels
            layer.scales = whole.scales
            layer.matrix.scales = address(whole.scales)
        else:
            panels = F.pad(self.panels.bfloat16(), (0, 0, 0, self.inputs % 2)).unflatten(1, (-1, 2)).transpose(2, 3)
            layer.matrix.bf16 = True
        layer.panels = _copy_to_huge_pages(panels)
        layer.matrix.panels = address(layer.panels)
        return layer

    def forward(self, x: Tensor) -> Tensor:
        x = contiguous_rows(x, self.inputs)
        y = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        compiled.require_library().linear(self.matrix, x.data_ptr(), None, y.data_ptr(), rows, torch.get_num_threads())
        return y


def contiguous_rows(x: Tensor, width: int) -> Tensor:
    """Return x contiguous, and refuse all but fp32 rows of `width` on the CPU, since the kernels read raw memory."""
    if x.dtype != torch.float32 or not x.is_cpu or x.shape[-1] != width:
        raise TypeError(f"expected fp32 rows of {width} on the CPU, got {x.dtype} {tuple(x.shape)} on {x.device}")
    return x.contiguous()


def address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _groups(weight: Tensor, size: int) -> Tensor:
    padding = -len(weight) % size
    if padding:
        weight = F.pad(weight, (0, 0, 0, padding))
    return weight.reshape(-1, size, weight.shape[1])


def _copy_to_huge_pages(values: Tensor) -> Tensor:
    """Return a contiguous copy that streams with few TLB misses, and goes back to the system when freed."""
    size = values.nbytes + -values.nbytes % _HUGE_PAGE if values.nbytes > _HUGE_PAGE // 2 else values.nbytes
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=values.dtype, count=values.numel()).view(values.shape).copy_(values)
