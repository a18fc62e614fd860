"""Attends from every anchor of a batch at once, as training needs, in memory that is linear in a document's length."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distill import Batch
from distill.runtime.attention import Layer, masked_attention

QUERIES = 512  # Queries per SDPA call. This bounds how many keys of other anchors each must skip.
LONG = 2048  # The tokens of a document beyond which its attention is computed again in the backward pass.
ROWS = 8192  # Likewise the rows of a batch, for the keys and values of its context.


def in_blocks(compute: Callable[..., Sequence[Tensor]], *rows: Tensor) -> Sequence[Tensor]:
    """Apply a function of single rows to inputs [length, ...], giving outputs [..., length, width].

    Of many rows, only the outputs are kept for the backward pass.
    """
    if len(rows[0]) <= ROWS:
        return compute(*rows)
    blocks = [_with_recomputation(compute)(*block) for block in zip(*(x.split(ROWS // 4) for x in rows), strict=True)]
    return [torch.cat(parts, -2) for parts in zip(*blocks, strict=True)]


def _with_recomputation(function: Callable[..., Any]) -> Callable[..., Any]:
    return functools.partial(checkpoint, function, use_reentrant=False)


class UnrolledAttention:
    """Lets an anchor's `slots` queries see its document's context before it, and its own keys in each of `extras`.

    Keys are the context [length], followed by `extras` times the anchors' own [anchors * slots].
    """

    def __init__(
        self,
        batch: Batch,
        *,
        slots: int,
        extras: int,
        kernel: str = "sdpa",
        window: int | None = None,
        causal: bool = False,
    ) -> None:
        """Work out which keys each query sees. If `causal`, a slot sees no later one; that takes a single extra.

        With `window`, the first slot sees only so many of the context's last rows, and each later slot one fewer.
        """
        self.batch = batch
        self.slots = slots
        self.kernel = kernel
        self.window = window
        self.causal = causal
        length = len(batch.tokens)
        device = batch.tokens.device
        anchors = batch.anchors.repeat_interleave(slots)
        seen = batch.positions[anchors]
        if window is not None:
            seen = seen.minimum(window - torch.arange(len(anchors), device=device) % slots)
        self._trunk = None
        if batch.trunks is not None and batch.forks is not None:  # An anchor in a branch sees the trunk up to its fork.
            trunks, forks = (each.repeat_interleave(slots) for each in (batch.trunks, batch.forks))
            self._trunk = trunks + batch.positions[anchors] - seen, trunks + forks
            seen = seen.minimum(batch.positions[anchors] - forks)
        self._first = anchors - seen
        self._end = anchors
        self._own = anchors + length
        self._names = torch.cat([torch.arange(length, device=device), *[self._own] * extras])
        self._block_mask: Any = None

    def sees(self, query: Tensor, key: Tensor) -> Tensor:
        name = self._names[key]
        own = name == self._own[query]
        if self.causal:
            own = own & (key - len(self.batch.tokens) <= query)
        if self._trunk is not None:
            own = own | (self._trunk[0][query] <= name) & (name < self._trunk[1][query])
        return (self._first[query] <= name) & (name < self._end[query]) | own

    def __call__(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend from queries [1, heads, anchors * slots, dim] to the context's keys and values, then each extra's."""
        return (self._flex if self.kernel == "flex" else self._sdpa)(layer, queries, keys, values)

    def _sdpa(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend one document at a time, so that no work is spent across documents."""
        lengths = self.batch.lengths
        runs = list(self.batch.contexts(max(1, QUERIES // self.slots), self.window))
        indices = torch.arange(len(self._names), device=queries.device).split([k.shape[2] for k in keys])
        # A slice's gradient is as large as the tensor that it was cut from. The pieces of a split share one.
        sizes = [(anchors.stop - anchors.start) * self.slots for *_, anchors in runs]
        sides = [(x[0].split(lengths, 2), [extra.split(sizes, 2) for extra in x[1:]]) for x in (keys, values)]
        places = indices[0].split(lengths)
        asking = queries.split(sizes, 2)

        def attend(run: int) -> Tensor:
            document, seen, anchors = runs[run]
            own = slice(anchors.start * self.slots, anchors.stop * self.slots)
            k, v = (
                torch.cat([*(context[document][:, :, rows] for rows in seen), *(each[run] for each in extras)], 2)
                for context, extras in sides
            )
            key = torch.cat([*(places[document][rows] for rows in seen), *(each[own] for each in indices[1:])])
            mask = self.sees(torch.arange(own.start, own.stop, device=key.device)[:, None], key)
            return masked_attention(layer, asking[run], k, values=v, mask=mask[None])

        # Kept for the backward pass, a long document's masks and copied keys would grow with the square of its length.
        calls = (_with_recomputation(attend) if lengths[document] > LONG else attend for document, *_ in runs)
        return torch.cat([call(run) for run, call in enumerate(calls)], 2)

    def _flex(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        from torch.nn.attention.flex_attention import create_block_mask, flex_attention  # Slow to import.

        if self._block_mask is None:
            # Uncompiled, it would hold the whole mask at once.
            create: Any = _compile(create_block_mask) if queries.is_cuda else create_block_mask
            self._block_mask = create(
                lambda _, __, q, k: self.sees(q, k),
                B=None,
                H=None,
                Q_LEN=len(self._own),
                KV_LEN=len(self._names),
                device=queries.device,
            )
        dtype = values[0].dtype  # Under autocast, normed queries and keys come in fp32.
        k, v = (torch.cat([part.to(dtype) for part in parts], 2) for parts in (keys, values))
        attend: Any = _compile(flex_attention) if queries.is_cuda else flex_attention
        return attend(queries.to(dtype), k, v, block_mask=self._block_mask, scale=layer.scale, enable_gqa=True)


@functools.cache
def _compile(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True)  # Every micro-batch has other lengths.
