"""The attention function that our models run with.

transformers computes queries, keys and values. The `step` passed to the model decides what they attend to,
so the same stock model serves cached decoding and packed training.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "draftsmith"


@dataclass(frozen=True)
class Layer:
    """How one layer attends."""

    index: int
    scale: float | None
    window: int | None = None
    softcap: float | None = None


class Step(Protocol):
    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """queries and result [rows, heads, width, dim]; keys and values [rows, kv_heads, width, dim]."""


def window_of(attention: Any) -> int | None:
    kinds = getattr(attention.config, "layer_types", None)
    slides = kinds is None or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(attention.config, "sliding_window", None) if slides else None


def causal_mask(query_positions: Tensor, length: int, window: int | None) -> Tensor:
    """[..., width] -> [..., width, length]."""
    distance = query_positions[..., None] - torch.arange(length, device=query_positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def masked_attention(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """mask [rows, width, length]. Grouped heads become extra queries, so keys and values are never copied."""
    rows, heads, width, dim = queries.shape
    groups = heads // keys.shape[1]
    queries, mask = queries.reshape(rows, -1, groups * width, dim), mask[:, None].repeat(1, 1, groups, 1)
    if layer.softcap is None:
        mixed = F.scaled_dot_product_attention(queries, keys, values, mask, scale=layer.scale)
    else:
        scores = torch.tanh(queries @ keys.mT * ((layer.scale or dim**-0.5) / layer.softcap)) * layer.softcap
        mixed = scores.masked_fill(~mask, -torch.inf).softmax(-1, dtype=torch.float32).to(values.dtype) @ values
    return mixed.reshape(rows, heads, width, -1)


@dataclass(frozen=True)
class PackedStep:
    """Documents laid end to end in one row, each attending to its own past."""

    lengths: Sequence[int]

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        parts = []
        for q, k, v in zip(*(x.split(list(self.lengths), 2) for x in (queries, keys, values)), strict=True):
            if layer.window is None and layer.softcap is None:
                parts.append(
                    F.scaled_dot_product_attention(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=True)
                )
            else:
                positions = torch.arange(q.shape[2], device=q.device)[None]
                parts.append(masked_attention(layer, q, k, v, causal_mask(positions, q.shape[2], layer.window)))
        return torch.cat(parts, 2)


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    if options.get("s_aux") is not None:
        raise NotImplementedError("it uses attention sinks")
    layer = Layer(module.layer_idx, options.get("scaling"), window_of(module), options.get("softcap"))
    return step.attend(layer, queries, keys, values).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attend)
