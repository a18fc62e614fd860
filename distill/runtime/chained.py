"""Attends for each depth of a draft that feeds its own state back: to the context, and to the chain's earlier keys."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Batch
from distill.runtime.attention import Layer
from distill.runtime.scored import HIDDEN, is_scored
from distill.runtime.unrolled import UnrolledAttention

_ADDED = 2  # Channels. One is used, but bf16 is multiplied in pairs.


class ChainAttention:
    """Serves the depths of one pass, which all have the same context.

    In bf16 on a CPU, copying that context for each depth would cost more than attending to it. So it is laid out once,
    and an anchor attends to its few own keys apart. One spare key stands for them among the context: an added channel
    gives it the log-sum of their scores, and brings back the weight that it got.
    """

    def __init__(self, batch: Batch, *, kernel: str = "sdpa", window: int | None = None) -> None:
        """With `window`, a query sees only so many keys, its chain's among them."""
        self._batch = batch
        self._kernel = kernel
        self._window = window
        self._readers: dict[int | None, Callable[[Tensor], Tensor]] = {}

    def __call__(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend from queries [1, heads, anchors, dim] to the context's keys and values, then each later depth's."""
        depth = len(keys) - 1
        window = self._window and max(0, self._window - depth)
        if self._kernel != "sdpa" or not is_scored(layer, values[0]):
            rule = UnrolledAttention(self._batch, slots=1, extras=depth, kernel=self._kernel, window=window)
            return rule(layer, queries, keys, values)
        if window and window >= max(self._batch.lengths):
            window = None
        scale = layer.scale or queries.shape[-1] ** -0.5
        if window not in self._readers:
            rule = UnrolledAttention(self._batch, slots=1, extras=0, window=window, sees_spare=True)
            self._readers[window] = rule.reader(
                replace(layer, scale=scale), [_with_spare(keys[0])], [_with_spare(values[0])]
            )
        asking = _grouped(queries.to(values[0].dtype), keys[0].shape[1])
        total = asking.new_full((*asking.shape[:-1], 1), HIDDEN)
        if depth:
            own_keys = torch.stack([_grouped(each, each.shape[1]) for each in keys[1:]])
            scores = (asking * own_keys).sum(-1, True).float() * scale
            total = (scores.logsumexp(0) / scale).to(asking.dtype)
        asking = torch.cat([asking, total.expand(-1, -1, -1, _ADDED)], -1)
        mixed, added = _grouped(self._readers[window](_by_head(asking)), keys[0].shape[1]).split(
            [values[0].shape[-1], _ADDED], -1
        )
        if depth:
            weights = (scores.softmax(0) * added[..., :1]).to(mixed.dtype)
            for weight, own in zip(weights, values[1:], strict=True):
                mixed = mixed + weight * _grouped(own, own.shape[1])
        return _by_head(mixed)


def _with_spare(context: Tensor) -> Tensor:
    """Add channels to context [1, heads, length, dim]. Its last row, which no anchor follows, becomes the spare."""
    rows = F.pad(context.transpose(1, 2), (0, _ADDED))
    rows[:, -1] = 0
    rows[:, -1, :, -_ADDED] = 1
    return rows.transpose(1, 2)


def _grouped(x: Tensor, kv_heads: int) -> Tensor:
    """View x [1, heads, anchors, dim] as [anchors, kv_heads, heads in a group, dim]."""
    return x.squeeze(0).transpose(0, 1).unflatten(1, (kv_heads, -1))


def _by_head(x: Tensor) -> Tensor:
    return x.flatten(1, 2).transpose(0, 1).unsqueeze(0)
