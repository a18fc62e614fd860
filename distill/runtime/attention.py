"""Registers the attention function that our models run with.

transformers computes queries, keys and values. The `step` passed to the model decides what they attend to,
so the same stock model serves cached decoding, packed documents, and a draft unrolled from every anchor.
"""

import math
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
MANY_KEYS = 4096  # From so many on, a GPU shares out the keys of a pass that has few queries.
_TILE = 64  # The queries of one head that the masked kernel gives to one of a GPU's processors.
_FEW_TILES = 16  # An H100 has 132 processors.
_KEY_PIECES = 32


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
    scores = PASS_SCORES * (1 if device.type == "cpu" else 8)
    return min(PASS_WIDTH, max(_LEAST_WIDTH, scores // span))


def causal_mask(query_positions: Tensor, length: int, window: int | None, chunk: int | None = None) -> Tensor:
    """Return a causal mask [..., width, length] for query positions [..., width], within any window or chunk."""
    distance = query_positions[..., None] - torch.arange(length, device=query_positions.device)
    if chunk is not None:
        return (distance >= 0) & (distance <= query_positions[..., None] % chunk)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


class Mask:
    """Holds which keys each query sees, and converts that only once for all the layers that attend under it."""

    def __init__(self, seen: Tensor) -> None:
        """Take `seen` [rows, width, length]."""
        self.seen = seen
        self._biases: dict[tuple[int, torch.dtype, float], Tensor] = {}

    def bias(self, groups: int, dtype: torch.dtype, *, hidden: float = -math.inf) -> Tensor:
        """Return what is added to the scores [rows, 1, groups * width, length] of heads that share their keys."""
        key = groups, dtype, hidden
        if key not in self._biases:
            rows, width, length = self.seen.shape
            bias = torch.full((rows, groups, width, length), hidden, dtype=dtype, device=self.seen.device)
            self._biases[key] = bias.masked_fill_(self.seen[:, None], 0).view(rows, 1, -1, length)
        return self._biases[key]


def _attention_dtype(values: Tensor) -> torch.dtype:
    """Return the dtype to attend in. Under a CPU's autocast it is fp32, in which the fused kernel is faster."""
    return torch.float32 if values.is_cpu and torch.is_autocast_enabled("cpu") else values.dtype


def _sdpa(queries: Tensor, keys: Tensor, values: Tensor, **options: Any) -> Tensor:
    """Run torch's attention in `_attention_dtype`."""
    if not (queries.is_cpu and torch.is_autocast_enabled("cpu")):
        return F.scaled_dot_product_attention(queries, keys, values, **options)
    with torch.autocast("cpu", enabled=False):
        return F.scaled_dot_product_attention(queries.float(), keys.float(), values.float(), **options).bfloat16()


def masked_attention(layer: Layer, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | Mask) -> Tensor:
    """Attend under mask [rows, width, length]. Grouped heads become extra queries, so no key or value is copied."""
    rows, heads, width, dim = queries.shape
    groups = heads // keys.shape[1]
    queries = queries.reshape(rows, -1, groups * width, dim)
    bias = (mask if isinstance(mask, Mask) else Mask(mask)).bias(groups, _attention_dtype(values))
    is_narrow = _would_idle_a_gpu(queries, keys)
    if layer.softcap is None and layer.sinks is None and not is_narrow:
        return _sdpa(queries, keys, values, attn_mask=bias, scale=layer.scale).reshape(rows, heads, width, -1)
    # Like the fused kernels, a narrow pass keeps its scores in fp32. Some targets have scores in the thousands.
    scores = (queries.float() @ keys.float().mT if is_narrow else queries @ keys.mT) * (layer.scale or dim**-0.5)
    scores = scores if layer.softcap is None else torch.tanh(scores / layer.softcap) * layer.softcap
    scores = scores + bias
    if layer.sinks is not None:
        sinks = layer.sinks.view(-1, groups, 1).repeat_interleave(width, 1)
        scores = torch.cat([scores, sinks.expand(rows, -1, -1, -1)], -1)
    weights = scores.softmax(-1, dtype=torch.float32)[..., : keys.shape[2]].to(values.dtype)
    return (_multiply_in_pieces(weights, values) if is_narrow else weights @ values).reshape(rows, heads, width, -1)


def _would_idle_a_gpu(queries: Tensor, keys: Tensor) -> bool:
    """Return whether the masked kernel would leave most of a GPU idle, since it shares out queries and never keys."""
    rows, heads, width, _ = queries.shape
    is_decoding_on_a_gpu = not (queries.is_cpu or queries.requires_grad)
    return is_decoding_on_a_gpu and keys.shape[2] >= MANY_KEYS and rows * heads * math.ceil(width / _TILE) <= _FEW_TILES


def _multiply_in_pieces(weights: Tensor, values: Tensor) -> Tensor:
    """Return weights [..., width, length] times values [..., length, dim], with a product for each piece of length."""
    pieces = math.gcd(values.shape[-2], _KEY_PIECES)
    parts = weights.unflatten(-1, (pieces, -1)).transpose(-2, -3) @ values.unflatten(-2, (pieces, -1))
    return parts.sum(-3).to(values.dtype)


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
