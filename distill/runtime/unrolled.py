"""Attention in training, for drafts that start a chain or a block at every anchor. One rule serves two kernels."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from distill.batch import Batch
from distill.runtime.attention import Layer, masked_attention

_QUERIES = 512  # That attend together under SDPA, which bounds the other anchors' keys that each must skip.


class UnrolledAttention:
    """An anchor's `slots` queries see its document's context before it, and its own keys in each of `extras`.

    Keys are the context [length], followed by `extras` times the anchors' own [anchors * slots].
    """

    def __init__(
        self,
        batch: Batch,
        slots: int,
        extras: int,
        kernel: str = "sdpa",
        reach: int | None = None,
        causal: bool = False,
    ) -> None:
        """With `reach`, the first slot sees only so many of the context's last rows, and each later slot one fewer.

        If `causal`, a slot sees no later one; that takes a single extra.
        """
        self.batch, self.slots, self.kernel, self.causal = batch, slots, kernel, causal
        length, device = len(batch.tokens), batch.tokens.device
        anchors = batch.anchors.repeat_interleave(slots)
        seen = batch.positions[anchors]
        if reach is not None:
            seen = seen.minimum(reach - torch.arange(len(anchors), device=device) % slots)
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
        """queries [1, heads, anchors * slots, dim]; keys and values are the context's, then each extra's."""
        return (self._flex if self.kernel == "flex" else self._sdpa)(layer, queries, keys, values)

    def _sdpa(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """A document at a time, so that no work is spent across documents."""
        indices = torch.arange(len(self._names), device=queries.device).split([k.shape[2] for k in keys])
        parts = []
        for rows, anchors in self.batch.runs(max(1, _QUERIES // self.slots)):
            own = slice(anchors.start * self.slots, anchors.stop * self.slots)
            k, v = (torch.cat([x[0][:, :, rows], *(y[:, :, own] for y in x[1:])], 2) for x in (keys, values))
            key = torch.cat([indices[0][rows], *(each[own] for each in indices[1:])])
            mask = self.sees(torch.arange(own.start, own.stop, device=key.device)[:, None], key)
            parts.append(masked_attention(layer, queries[:, :, own], k, v, mask[None]))
        return torch.cat(parts, 2)

    def _flex(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow to import.

        if self._block_mask is None:
            sizes = len(self._own), len(self._names)
            # Uncompiled, it would hold the whole mask at once.
            create: Any = _compiled(create_block_mask) if queries.is_cuda else create_block_mask
            self._block_mask = create(
                lambda _, __, query, key: self.sees(query, key), None, None, *sizes, device=queries.device
            )
        dtype = values[0].dtype  # Under autocast, normed queries and keys come in fp32.
        k, v = (torch.cat([part.to(dtype) for part in parts], 2) for parts in (keys, values))
        attend: Any = _compiled(flex_attention) if queries.is_cuda else flex_attention
        return attend(queries.to(dtype), k, v, block_mask=self._block_mask, scale=layer.scale, enable_gqa=True)


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)  # Every micro-batch has other lengths.
