"""Attends to keys that lie in pieces, such as pages: to all at once, each by itself, and then weighs the results."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.runtime.attention import Layer

ALIGNMENT = 8  # The fused kernels need the length of a piece, and of a head, to be a multiple of this.


class Pieces:
    """Holds what the layers of a pass share: which pieces make up each row, and what the queries see of them."""

    def __init__(self, table: Tensor, mask: Tensor) -> None:
        """`table` [rows, n] numbers each row's pieces. mask [pieces, width, length] may hide a piece altogether."""
        hidden = ~mask.any(-1)
        self._table = table
        self._mask = mask | hidden[..., None]  # Kernels differ on a query that sees nothing, so it is dropped later.
        self._hidden = hidden[table].transpose(1, 2)
        self._layouts: dict[tuple[int, int, torch.dtype], tuple[Tensor, Tensor, Tensor]] = {}

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Give [rows, heads, width, dim], from each piece's queries [pieces, heads, width, dim], keys and values."""
        pieces, heads, width, dim = queries.shape
        rows, count = self._table.shape
        kv_heads = keys.shape[1]
        groups = heads // kv_heads
        bias, hidden, places = self._layout(kv_heads, groups, keys.dtype)
        grouped = queries.to(keys.dtype).reshape(pieces, kv_heads, groups * width, dim)
        outputs, totals = _attend_with_totals(layer, grouped, keys, values=values, bias=bias)
        # The least number and not minus infinity, which would give NaN for an idle row.
        scores = totals[self._table].permute(0, 2, 3, 1).masked_fill(hidden, torch.finfo(totals.dtype).min)
        if layer.sinks is not None:
            sinks = layer.sinks.view(kv_heads, groups, 1).repeat_interleave(width, 1)
            scores = torch.cat([scores, sinks.expand(rows, -1, -1, -1)], -1)
        weights = scores.softmax(-1)[..., :count].to(outputs.dtype).reshape(-1, count)
        # A weighted sum of chosen rows, which unlike `index_add` gives the same bits every time.
        vectors = outputs.transpose(1, 2).flatten(0, 2)
        return F.embedding_bag(places, vectors, mode="sum", per_sample_weights=weights).view(rows, heads, width, -1)

    def _layout(self, kv_heads: int, groups: int, dtype: torch.dtype) -> tuple[Tensor, Tensor, Tensor]:
        """Return for grouped queries their bias, the pieces hidden from them, and where their outputs lie."""
        key = kv_heads, groups, dtype
        if key not in self._layouts:
            mask = self._mask[:, None].repeat(1, 1, groups, 1)
            bias = torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf).expand(-1, kv_heads, -1, -1)
            size = mask.shape[2] * kv_heads
            within = torch.arange(size, device=mask.device).view(-1, kv_heads).T
            places = (self._table[:, None, None] * size + within[..., None]).flatten(0, 2).contiguous()
            self._layouts[key] = bias, self._hidden[:, None].repeat(1, 1, groups, 1), places
        return self._layouts[key]


def _attend_with_totals(
    layer: Layer, queries: Tensor, keys: Tensor, *, values: Tensor, bias: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the attention's output, and in fp32 the log of each query's sum of exponentiated scores."""
    dim = queries.shape[-1]
    if layer.softcap is not None or dim % ALIGNMENT or dim != values.shape[-1]:
        scores = queries @ keys.mT * (layer.scale or dim**-0.5)
        scores = scores if layer.softcap is None else torch.tanh(scores / layer.softcap) * layer.softcap
        scores = scores.float() + bias
        return scores.softmax(-1).to(values.dtype) @ values, scores.logsumexp(-1)
    # These are the kernels of `scaled_dot_product_attention` under a mask, which itself does not return the totals.
    if queries.is_cpu:
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return fused(queries, keys, values, attn_mask=bias, scale=layer.scale)
    fused = torch.ops.aten._scaled_dot_product_efficient_attention
    outputs, totals, *_ = fused(queries, keys, values, bias, compute_log_sumexp=True, scale=layer.scale)
    return outputs, totals[..., : queries.shape[2]]
