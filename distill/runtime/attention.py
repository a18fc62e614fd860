"""Registers the attention function that our models run with.

transformers computes queries, keys and values. The `step` passed to the model decides what they attend to,
so the same stock model serves cached decoding, packed documents, and a draft unrolled from every anchor.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AttentionInterface

from distill import Batch

IMPLEMENTATION = "draftsmith"
CHUNKED = "chunked_attention"
_QUERIES = 512  # Queries per SDPA call. This bounds how many keys of other anchors each must skip.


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
    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Attend from queries [rows, heads, width, dim], also the result's shape. Keys and values have kv_heads."""


def window_of(attention: Any) -> int | None:
    kinds = getattr(attention.config, "layer_types", None)
    slides = kinds is None or kinds[attention.layer_idx] == "sliding_attention"
    return getattr(attention.config, "sliding_window", None) if slides else None


def _chunk_of(attention: Any) -> int | None:
    kinds = getattr(attention.config, "layer_types", None)
    return attention.config.attention_chunk_size if kinds and kinds[attention.layer_idx] == CHUNKED else None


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
    queries, mask = queries.reshape(rows, -1, groups * width, dim), mask[:, None].repeat(1, 1, groups, 1)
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

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        parts = []
        for q, k, v in zip(*(x.split(list(self.lengths), 2) for x in (queries, keys, values)), strict=True):
            if layer.is_plain:
                parts.append(_sdpa(q, k, v, is_causal=True, scale=layer.scale, enable_gqa=True))
            else:
                positions = torch.arange(q.shape[2], device=q.device)[None]
                mask = causal_mask(positions, q.shape[2], layer.window, layer.chunk)
                parts.append(masked_attention(layer, q, k, v, mask))
        return torch.cat(parts, 2)


def _attend(
    module: Any, queries: Tensor, keys: Tensor, values: Tensor, attention_mask: Any, *, step: Step, **options: Any
) -> tuple[Tensor, None]:
    scale, softcap, sinks = map(options.get, ("scaling", "softcap", "s_aux"))
    layer = Layer(module.layer_idx, scale, window_of(module), softcap, sinks, _chunk_of(module))
    return step.attend(layer, queries, keys, values).transpose(1, 2), None


AttentionInterface.register(IMPLEMENTATION, _attend)


class UnrolledAttention:
    """Lets an anchor's `slots` queries see its document's context before it, and its own keys in each of `extras`.

    Keys are the context [length], followed by `extras` times the anchors' own [anchors * slots].
    """

    def __init__(
        self,
        batch: Batch,
        slots: int,
        extras: int,
        kernel: str = "sdpa",
        window: int | None = None,
        causal: bool = False,
    ) -> None:
        """Work out which keys each query sees. If `causal`, a slot sees no later one; that takes a single extra.

        With `window`, the first slot sees only so many of the context's last rows, and each later slot one fewer.
        """
        self.batch, self.slots, self.kernel, self.causal = batch, slots, kernel, causal
        length, device = len(batch.tokens), batch.tokens.device
        anchors = batch.anchors.repeat_interleave(slots)
        seen = batch.positions[anchors]
        if window is not None:
            seen = seen.minimum(window - torch.arange(len(anchors), device=device) % slots)
        self._first, self._end, self._own = anchors - seen, anchors, anchors + length
        self._names = torch.cat([torch.arange(length, device=device), *[self._own] * extras])
        self._block_mask: Any = None

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        name = self._names[key]
        own = name == self._own[query]
        if self.causal:
            own = own & (key - len(self.batch.tokens) <= query)
        return (self._first[query] <= name) & (name < self._end[query]) | own

    def __call__(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend from queries [1, heads, anchors * slots, dim] to the context's keys and values, then each extra's."""
        return (self._flex if self.kernel == "flex" else self._sdpa)(layer, queries, keys, values)

    def _sdpa(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend one document at a time, so that no work is spent across documents."""
        indices = torch.arange(len(self._names), device=queries.device).split([k.shape[2] for k in keys])
        runs, starts = list(self.batch.runs(max(1, _QUERIES // self.slots))), [0, *accumulate(self.batch.lengths)]
        # A slice's gradient is as large as the tensor that it was cut from. The pieces of a split share one.
        sizes = [(anchors.stop - anchors.start) * self.slots for _, anchors in runs]
        contexts = [dict(zip(starts, x[0].split(self.batch.lengths, 2), strict=False)) for x in (keys, values)]
        extras = [[extra.split(sizes, 2) for extra in x[1:]] for x in (keys, values)]
        parts = []
        for run, ((rows, anchors), asking) in enumerate(zip(runs, queries.split(sizes, 2), strict=True)):
            own = slice(anchors.start * self.slots, anchors.stop * self.slots)
            k, v = (
                torch.cat([context[rows.start][:, :, : rows.stop - rows.start], *(each[run] for each in pieces)], 2)
                for context, pieces in zip(contexts, extras, strict=True)
            )
            key = torch.cat([indices[0][rows], *(each[own] for each in indices[1:])])
            mask = self.sees(torch.arange(own.start, own.stop, device=key.device)[:, None], key)
            parts.append(masked_attention(layer, asking, k, v, mask[None]))
        return torch.cat(parts, 2)

    def _flex(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow to import.

        if self._block_mask is None:
            sizes = len(self._own), len(self._names)
            # Uncompiled, it would hold the whole mask at once.
            create: Any = _compiled(create_block_mask) if queries.is_cuda else create_block_mask
            self._block_mask = create(lambda _, __, q, k: self.sees(q, k), None, None, *sizes, device=queries.device)
        dtype = values[0].dtype  # Under autocast, normed queries and keys come in fp32.
        k, v = (torch.cat([part.to(dtype) for part in parts], 2) for parts in (keys, values))
        attend: Any = _compiled(flex_attention) if queries.is_cuda else flex_attention
        return attend(queries.to(dtype), k, v, block_mask=self._block_mask, scale=layer.scale, enable_gqa=True)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)  # Every micro-batch has other lengths.
