"""Attends from every anchor of a batch at once, as training needs, in memory that is linear in a document's length."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from distill import Batch
from distill.runtime.attention import Layer, Mask, masked_attention
from distill.runtime.flex import block_mask, flex
from distill.runtime.scored import is_scored, scored_attention
from distill.runtime.sight import Sight

QUERIES = 512  # The most queries of a run. This bounds how many keys of other anchors each must skip.
# A CPU pays for each skipped key, but shorter runs copy the context more often. So it shortens them in short documents.
_CPU_QUERIES = 128
_SHORT = 512
LONG = 2048  # The tokens of a document beyond which its attention is computed again in the backward pass.
ROWS = 8192  # Likewise the rows of a batch, for the keys and values of its context.
_ALIGNMENT = 8  # A GPU copies a mask whose rows are not a multiple of this.
_SCORED_ALIGNMENT = 16  # Of queries and keys, since oneDNN compiles a kernel for each new shape.
# The scores of one head that take as long as one more call. Runs share a call while their padding stays below it.
_CPU_CALL = 1 << 12
_GPU_CALL = 1 << 20
_LONG_CALL = 8  # The most scores of a call for long documents, in the same unit. This bounds its memory.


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


class _Run(NamedTuple):
    """Names the queries of some neighbouring anchors of one document, and the keys that any of them may see."""

    queries: range
    keys: list[range]
    is_long: bool

    @property
    def size(self) -> tuple[int, int]:
        return len(self.queries), sum(map(len, self.keys))


class _Call(NamedTuple):
    """Holds the indices of runs that are padded to one size, and so attend in one call."""

    queries: Tensor  # [runs, width]
    keys: Tensor  # [runs, length]
    mask: Mask | None  # None for long documents, whose masks would grow with the square of their length.


def _share_calls(runs: Sequence[_Run], device: torch.device) -> list[list[_Run]]:
    """Group runs of about the same size. Those of long documents come last."""
    spare = _CPU_CALL if device.type == "cpu" else _GPU_CALL
    groups: list[list[_Run]] = []
    for run in sorted(runs, key=lambda run: (run.is_long, run.size)):
        joined = [*groups[-1], run] if groups else []
        if joined and joined[0].is_long == run.is_long:
            widths, lengths = zip(*(each.size for each in joined), strict=True)
            padded = len(joined) * max(widths) * max(lengths)
            is_tight = padded - sum(width * length for width, length in zip(widths, lengths, strict=True)) <= spare
            if is_tight and (not run.is_long or padded <= _LONG_CALL * spare):
                groups[-1] = joined
                continue
        groups.append([run])
    return groups


def _padded_indices(rows: Sequence[Sequence[range]], places: Tensor, *, padding: int, multiple: int = 1) -> Tensor:
    """Lay out each row's ranges of `places`, and fill it up with the place `padding`, in a single copy."""
    sizes = [sum(map(len, row)) for row in rows]
    width = max(sizes) + -max(sizes) % multiple
    pieces = []
    for row, size in zip(rows, sizes, strict=True):
        pieces += [places[part.start : part.stop] for part in row]
        pieces.append(places[padding].expand(width - size))
    return torch.cat(pieces).view(len(rows), width)


def _by_token(parts: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
    """Join parts [1, heads, tokens, dim] into rows [tokens, heads * dim]."""
    rows = [part.squeeze(0).transpose(0, 1).to(dtype) for part in parts]
    return (torch.cat(rows) if len(rows) > 1 else rows[0]).flatten(1)


def _pick(rows: Tensor, indices: Sequence[Tensor], padding: int | None) -> list[Tensor]:
    """Return `rows` at each of the indices. One lookup serves all, since its gradient is as large as `rows`."""
    if len(indices) < 2:
        return [F.embedding(each, rows, padding) for each in indices]
    picked = F.embedding(torch.cat([each.flatten() for each in indices]), rows, padding)
    parts = picked.split([each.numel() for each in indices])
    return [part.view(*each.shape, -1) for part, each in zip(parts, indices, strict=True)]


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
        sees_spare: bool = False,
    ) -> None:
        """Work out which keys each query sees. If `causal`, a slot sees no later one; that takes a single extra.

        With `window`, the first slot sees only so many of the context's last rows, and each later slot one fewer.
        With `sees_spare`, every query also sees the context's last row, which gets no gradient. Flex lacks that.
        """
        self.batch = batch
        self.slots = slots
        self.extras = extras
        self.window = window
        self._sees_spare = sees_spare
        # A pass without gradients would use up more of the few compilations that torch allows a function.
        self._is_flex = kernel == "flex" and torch.is_grad_enabled()
        length = len(batch.tokens)
        self._unseen = length - 1  # No anchor follows the context's last row, so it can serve as padding.
        device = batch.tokens.device
        anchors = batch.anchors.repeat_interleave(slots)
        seen = batch.positions[anchors]
        if window is not None:
            seen = seen.minimum(window - torch.arange(len(anchors), device=device) % slots)
        trunk = None
        if batch.trunks is not None and batch.forks is not None:  # An anchor in a branch sees the trunk up to its fork.
            trunks, forks = (each.repeat_interleave(slots) for each in (batch.trunks, batch.forks))
            trunk = trunks + batch.positions[anchors] - seen, trunks + forks
            seen = seen.minimum(batch.positions[anchors] - forks)
        own = anchors + length
        self._sight = Sight(
            names=torch.cat([torch.arange(length, device=device), *[own] * extras]),
            own=own,
            context=(anchors - seen, anchors),
            trunk=trunk,
            last=torch.arange(length, length + len(anchors), device=device) if causal else None,
        )
        self._calls: list[_Call] = []
        self._block_mask: Any = None

    def __call__(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        """Attend from queries [1, heads, anchors * slots, dim] to the context's keys and values, then each extra's."""
        return self._flex(layer, queries, keys, values) if self._is_flex else self.reader(layer, keys, values)(queries)

    def _runs(self) -> list[_Run]:
        batch = self.batch
        starts = list(itertools.accumulate(batch.lengths, initial=0))
        extras = [starts[-1] + extra * len(self._sight.own) for extra in range(self.extras)]
        reach = [sum(segment) for own in batch.segments for segment in own] if batch.segments else batch.lengths
        is_short = batch.tokens.is_cpu and max(reach) <= _SHORT
        most = min(QUERIES, _CPU_QUERIES) if is_short else QUERIES
        runs = []
        for document, seen, anchors in batch.contexts(max(1, most // self.slots), self.window):
            queries = range(anchors.start * self.slots, anchors.stop * self.slots)
            keys = [range(starts[document] + rows.start, starts[document] + rows.stop) for rows in seen]
            keys += [range(first + queries.start, first + queries.stop) for first in extras]
            if self._sees_spare:  # That row is the padding too, so this makes it the last key.
                keys.append(range(self._unseen, self._unseen + 1))
            runs.append(_Run(queries, keys, is_long=batch.lengths[document] > LONG))
        return runs

    def _plan_calls(self, multiple: int) -> None:
        """Cut the queries into runs, so that no work is spent across documents, and share those among few calls."""
        device = self.batch.tokens.device
        groups = _share_calls(self._runs(), device)
        outputs = []  # Each run's first query, and the rows of the calls' joined results that are its own.
        row = 0
        for group in groups:
            width = max(len(run.queries) for run in group)
            width += -width % multiple
            for run in group:
                outputs.append((run.queries.start, range(row, row + len(run.queries))))
                row += width
        places = torch.arange(max(row, len(self._sight.names)), device=device)
        outputs.sort(key=lambda output: output[0])
        self._outputs = _padded_indices([[rows for _, rows in outputs]], places, padding=0)
        for group in groups:
            queries = _padded_indices([[run.queries] for run in group], places, padding=0, multiple=multiple)
            keys = _padded_indices(
                [run.keys for run in group], places, padding=self._unseen, multiple=max(multiple, _ALIGNMENT)
            )
            self._calls.append(_Call(queries, keys, None if group[0].is_long else self._mask(queries, keys)))

    def _mask(self, queries: Tensor, keys: Tensor) -> Mask:
        seen = self._sight.sees(queries[:, :, None], keys[:, None])
        if self._sees_spare:
            seen[..., -1] = True
        return Mask(seen)

    def reader(self, layer: Layer, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Callable[[Tensor], Tensor]:
        """Lay out the keys and values for each call, and return a function that attends to them from queries."""
        kv_heads = keys[0].shape[1]
        dtype = values[0].dtype  # Under autocast, normed queries and keys come in fp32.
        kernel = scored_attention if is_scored(layer, values[0]) else masked_attention
        if not self._calls:
            self._plan_calls(_SCORED_ALIGNMENT if kernel is scored_attention else 1)
        key_rows, value_rows = (_by_token(parts, dtype) for parts in (keys, values))

        def by_head(rows: Tensor, heads: int = kv_heads) -> Tensor:
            parted = rows.unflatten(2, (heads, -1)).transpose(1, 2)
            return parted.contiguous() if kernel is scored_attention else parted

        def attend(q: Tensor, k: Tensor, v: Tensor, mask: Mask) -> Tensor:
            return kernel(layer, q, k, values=v, mask=mask).transpose(1, 2).flatten(2).flatten(0, 1)

        def pick_and_attend(q: Tensor, call: _Call) -> Tensor:
            k, v = (by_head(F.embedding(call.keys, rows, self._unseen)) for rows in (key_rows, value_rows))
            return attend(q, k, v, mask=self._mask(call.queries, call.keys))

        kept = [call.keys for call in self._calls if call.mask]
        picked_keys, picked_values = ([*map(by_head, _pick(x, kept, self._unseen))] for x in (key_rows, value_rows))

        def read(queries: Tensor) -> Tensor:
            heads = queries.shape[1]
            asking = _pick(_by_token([queries], dtype), [call.queries for call in self._calls], None)
            results = []
            for index, call in enumerate(self._calls):
                q = by_head(asking[index], heads)
                if call.mask:
                    results.append(attend(q, picked_keys[index], picked_values[index], mask=call.mask))
                else:
                    results.append(_with_recomputation(pick_and_attend)(q, call))
            mixed = F.embedding(self._outputs, torch.cat(results) if len(results) > 1 else results[0])
            return mixed.unflatten(2, (heads, -1)).transpose(1, 2)

        return read

    def _flex(self, layer: Layer, queries: Tensor, keys: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
        if self._block_mask is None:
            self._block_mask = block_mask(self._sight)
        return flex(layer, queries, keys, values=values, mask=self._block_mask)
