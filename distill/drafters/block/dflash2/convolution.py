"""Implements DFlash2's layer, in which each slot of a block mixes in the slots just before it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config

from distill.drafters.block.model import BlockLayer


class DynamicConvolution(nn.Module):
    """Convolves a sublayer's input and its output along the block, with kernels that depend on that input.

    A kernel is a learnt weight per channel, plus a predicted offset per group of channels. It starts as the identity.
    """

    def __init__(self, size: int, kernel_size: int, group_size: int) -> None:
        super().__init__()
        self.group_size = group_size
        self.base_kernel = nn.Parameter(torch.zeros(2, kernel_size, size))  # [input or output, slots back, channel]
        self.kernel_projection = nn.Linear(size, 2 * kernel_size * (size // group_size), bias=False)
        nn.init.ones_(self.base_kernel[:, 0])
        nn.init.zeros_(self.kernel_projection.weight)

    def forward(self, sublayer: Callable[[Tensor], Tensor], x: Tensor, slots: int) -> Tensor:
        """Run `sublayer` between the two convolutions, on blocks of `slots` laid end to end in x [1, length, size]."""
        base = self.base_kernel.unflatten(-1, (-1, self.group_size))
        offsets = self.kernel_projection(x).view(-1, slots, *base.shape[:-1], 1)
        before, after = (base + offsets).flatten(-2).unbind(2)
        return _convolve(sublayer(_convolve(x, before)), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """Apply kernels [blocks, slots, slots back, size] to x [1, length, size]. No slot reads outside its own block."""
    own, *earlier = kernels.unbind(2)
    shifted = x.reshape(own.shape)
    total = own * shifted
    for weights in earlier:
        shifted = F.pad(shifted[:, :-1], (0, 0, 1, 0))
        total = total + weights * shifted
    return total.reshape(x.shape)


class ConvolvedLayer(BlockLayer):
    """A DFlash layer with convolutions around its attention and its MLP. The context's keys and values skip them."""

    def __init__(self, config: Qwen3Config, index: int, kernel_size: int, group_size: int) -> None:
        super().__init__(config, index)
        self.attention_conv = DynamicConvolution(config.hidden_size, kernel_size, group_size)
        self.mlp_conv = DynamicConvolution(config.hidden_size, kernel_size, group_size)

    def forward(self, hidden: Tensor, *, slots: int, **attention: Any) -> Tensor:
        def attend(x: Tensor) -> Tensor:
            return self.self_attn(x, attention_mask=None, **attention)[0]

        hidden = hidden + self.attention_conv(attend, self.input_layernorm(hidden), slots)
        return hidden + self.mlp_conv(self.mlp, self.post_attention_layernorm(hidden), slots)
