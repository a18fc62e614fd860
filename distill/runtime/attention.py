"""Registers the attention function that our models run with.

transformers computes queries, keys and values. The `step` passed to the model decides what they attend to,
so the same stock model serves cached decoding, packed documents, and a draft unrolled from every anchor.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

IMPLEMENTATION = "draftsmith"
CHUNKED = "chunked_attention"
_LEAST_WIDTH = 64
PASS_WIDTH = 1024
PASS_SCORES = 1 << 22


@dataclass(frozen=True)
class Layer:
    """Describes how one layer attends."""

    index: int
    scale: float | None
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None  # [heads]: the score of a key that every query sees, and whose value is zero
    chunk: int | None = None  # A query sees only the keys in its own run of so many positions.

    @property
    def is_plain(self) -> bool:
        return self.window is None and self.softcap is None and self.sinks is None and self.chunk is None


class Step(Protocol):
    """Decides what the queries of one pass attend to."""

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend from queries [rows, heads, width, dim], also the result's shape. Keys and values have kv_heads."""


def sliding_window(attention: Any) -> int | None:
    """Return the window of a transformers attention module, or None if it sees all earlier tokens."""
    kinds = getattr(attention.config, "layer_types", None)
    slides = kinds is None or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(attention.config, "sliding_window", None) if slides else None


def _chunk_size(attention: Any) -> int | None:
    kinds = getattr(attention.config, "layer_types", None)
    return attention.config.attention_chunk_size if kinds and kinds[attention.layer_idx] == CHUNKED else None


def pass_width(span: int, device: torch.device) -> int:
    """Return the most tokens of one pass in a context of `span`. Pieces so small bound the attention's memory."""
    scores = PASS_SCORES * (8 if device.type == "cuda" else 1)
    return min(PASS_WIDTH, max(_LEAST_WIDTH, scores // span))


def causal_mask(query_positions: Tensor, length: int, window: int | None, chunk: int | None = None) -> Tensor:
    """Return a causal mask [..., width, length] for query positions [..., width], within any window or chunk."""
    distance = query_positions[..., None] - torch.arange(length, device=query_positions.device)
    if chunk is not None:
        return (distance >= 0) & (distance <= query_positions[..., None] % chunk)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """Run torch's attention, in fp32 under a CPU's autocast: in bf16, it compiles kernels for every new length."""
    if not (queries.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.scaled_dot_product_attention(queries, keys, values, **options)
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(queries.float(), keys.float(), values.float(), **options).bfloat16()


def masked_attention(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    """Attend under mask [rows, width, length]. Grouped heads become extra queries, so no key or value is copied."""
    rows, heads, width, dim = queries.shape
    groups = heads // keys.shape[1]
    queries = queries.reshape(rows, -1, groups * width, dim)
    mask = mask[:, None].repeat(1, 1, groups, 1)
    if layer.softcap is None and layer.sinks is None:
        return _sdpa(queries, keys, values, attn_mask=mask, scale=layer.scale).reshape(rows, heads, width, -1)
    scores = queries @ keys.mT * (layer.scale or dim**-0.5)
    scores = scores if layer.softcap is None else torch.tanh(scores / layer.softcap) * layer.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if layer.sinks is not None:
        sinks = layer.sinks.view(-1, groups, 1).repeat_interleave(width, 1)
        scores = torch.cat([scores, sinks.expand(rows, -1, -1, -1)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]]
    return (weights.to(values.dtype) @ values).reshape(rows, heads, width, -1)


@dataclass(frozen=True)
class PackedStep:
    """Attends for documents laid end to end in one row, each of which sees only its own past."""

    lengths: Sequence[int]
    segments: Sequence[Sequence[tuple[int, int]]] | None = None  # As in `Batch`.

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        parts = []
        documents = zip(*(x.split(list(self.lengths), 2) for x in (queries, keys, values)), strict=True)
        for index, document in enumerate(documents):
            segments = self.segments[index] if self.segments else [(0, self.lengths[index])]
            pieces = (x.split([rows for _, rows in segments], 2) for x in document)
            for (fork, _), q, k, v in zip(segments, *pieces, strict=True):
                if fork:  # Kept for the backward pass, each branch's copy of the trunk would add up quadratically.
                    trunk_keys, trunk_values = (x[:, :, :fork] for x in document[1:])
                    parts.append(
                        checkpoint(_attend_in_branch, layer, q, k, v, trunk_keys, trunk_values, use_reentrant=False)
                    )
                elif layer.is_plain:
                    parts.append(_sdpa(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=True))
                else:
                    parts.append(_attend_causally(layer, q, k, values=v))
        return torch.cat(parts, 2)


def _attend_causally(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """Attend from queries that belong to the last of the keys, a few at a time, so that the scores stay small."""
    length = keys.shape[2]
    width = pass_width(length, queries.device)
    if queries.shape[2] > width:
        parts = []
        end = length - queries.shape[2]
        for piece in queries.split(width, 2):
            end += piece.shape[2]
            parts.append(
                checkpoint(_attend_causally, layer, piece, keys[:, :, :end], values[:, :, :end], use_reentrant=False)
            )
        return torch.cat(parts, 2)
    positions = torch.arange(length - queries.shape[2], length, device=queries.device)[None]
    return masked_attention(
        layer, queries, keys, values=values, mask=causal_mask(positions, length, layer.window, chunk=layer.chunk)
    )


def _attend_in_branch(
    layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, trunk_keys: Tensor, trunk_values: Tensor
) -> Tensor:
    return _attend_causally(
        layer, queries, torch.cat([trunk_keys, keys], 2), values=torch.cat([trunk_values, values], 2)
    )


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    layer = Layer(
        index=module.layer_idx,
        scale=options.get("scaling"),
        window=sliding_window(module),
        softcap=options.get("softcap"),
        sinks=options.get("s_aux"),
        chunk=_chunk_size(module),
    )
    return step.attend(layer, queries, keys, values).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attend)
