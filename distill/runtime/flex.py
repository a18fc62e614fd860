"""Runs FlexAttention so that all micro-batches share a compilation.

torch compiles a function eight times at most, and then runs it unfused, with all scores in memory. It compiles anew for
a length that is no multiple of its block or is a single block, for other strides, and for another form of mask.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.runtime.attention import Layer
from distill.runtime.sight import Sight

BLOCK = 128


def block_mask(sight: Sight) -> Any:
    """Return the mask for padded lengths. A query that is padding sees nothing, and no query sees such a key."""
    from torch.nn.attention.flex_attention import create_block_mask  # Slow to import.

    queries = _padded_length(len(sight.own), least=2 * BLOCK)
    keys = _padded_length(len(sight.names), least=queries + BLOCK)  # torch takes equal lengths to be always equal.
    nowhere = torch.zeros_like(sight.own)

    def per_query(values: Tensor) -> Tensor:
        return F.pad(values, (0, queries - len(values)), value=-1)

    first, end, trunk_first, trunk_end = map(per_query, (*sight.context, *(sight.trunk or (nowhere, nowhere))))
    padded = Sight(
        names=F.pad(sight.names, (0, keys - len(sight.names)), value=-2),
        own=per_query(sight.own),
        context=(first, end),
        trunk=(trunk_first, trunk_end),
        last=per_query(nowhere + keys if sight.last is None else sight.last),
    )
    device = nowhere.device
    create = _compile(create_block_mask, device)  # Uncompiled, it would hold the whole mask at once.
    return create(lambda _, __, q, k: padded.sees(q, k), B=None, H=None, Q_LEN=queries, KV_LEN=keys, device=device)


def flex(layer: Layer, queries: Tensor, keys: Sequence[Tensor], *, values: Sequence[Tensor], mask: Any) -> Tensor:
    """Attend from queries [1, heads, width, dim] to keys and values that come in parts, under a `block_mask`."""
    from torch.nn.attention.flex_attention import flex_attention

    dtype = values[0].dtype  # Under autocast, normed queries and keys come in fp32.

    def join(parts: Sequence[Tensor], length: int) -> Tensor:
        _, heads, _, dim = parts[0].shape
        padding = parts[0].new_zeros(1, heads, length - sum(part.shape[2] for part in parts), dim)
        return torch.cat([part.to(dtype) for part in (*parts, padding)], 2).contiguous()

    width, length = mask.seq_lengths
    inputs = join([queries], width), join(keys, length), join(values, length)
    mixed = _compile(flex_attention, queries.device)(*inputs, block_mask=mask, scale=layer.scale, enable_gqa=True)
    return mixed[:, :, : queries.shape[2]]


def _padded_length(length: int, least: int) -> int:
    return max(least, length + -length % BLOCK)


@functools.cache
def _compile(function: Callable[..., Any], device: torch.device) -> Callable[..., Any]:
    return torch.compile(function, dynamic=True) if device.type == "cuda" else function
