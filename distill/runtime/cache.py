"""Provides a static KV cache, the passes that write to it, and a pool of caches to reuse."""

import functools
import math
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.runtime.attention import Layer, Mask, causal_mask, masked_attention, pass_width
from distill.runtime.device import Runtime
from distill.runtime.graphs import Graphs

Forward = Callable[..., tuple[Tensor, ...]]

_GRAPH_WIDTH = 32  # Wider passes, other than trees, are prefills, whose shapes seldom repeat.
_BUCKET = 256


class KVCache:
    """Holds keys and values with no cursor: each call says where it writes, so rollback is arithmetic on a position."""

    def __init__(self, runtime: Runtime, rows: int = 1, capacity: int = _BUCKET) -> None:
        self.runtime = runtime
        self.rows = rows
        self.capacity = capacity
        self.shared = 0  # How many tokens begin every row alike. A kernel may read those from any row.
        self.layers: dict[int, tuple[Tensor, Tensor]] = {}  # Keys and values [rows, kv_heads, capacity, dim].
        self._graphs = Graphs() if runtime.cuda_graphs else None

    @property
    def shape(self) -> tuple[int, int]:
        """Return the first and the third size of a layer's keys."""
        return self.rows, self.capacity

    @property
    def spare_tokens(self) -> float:
        """Return how many more tokens the rows can `hold` between them."""
        return math.inf

    def hold(self, row: int, length: int) -> bool:
        """Give a row room for just so many tokens, and return whether there is that much. Here each has its own."""
        return True

    @torch.no_grad()
    def run(
        self,
        forward: Forward,
        *inputs: Tensor,
        start: Sequence[int],
        row: int = 0,
        options: tuple[Hashable, ...] = (),
        visible: Tensor | None = None,
        only_stores: bool = False,
    ) -> tuple[Tensor, ...]:
        """Call `forward(step, *inputs, *options)`, writing the cache from position `start[i]` of row `row + i`.

        Inputs and outputs are [rows, width, ...]. A cache serves one model. For a tree, visible [width, n] says
        which of the n slots that end with this pass each token sees. It sees all earlier ones.
        `only_stores` lets a model of one layer stop once it has stored its keys and values. Its outputs are then void.
        """
        rows, width = inputs[0].shape[:2]
        if len(start) != rows or row + rows > self.rows or min(start) < 0:
            raise ValueError(f"{rows} rows from row {row} at positions {start} do not fit a cache of {self.rows} rows")
        span = max(start) + width
        self._reserve(span)
        most = pass_width(span, self.runtime.device)
        if width > most and visible is None:
            run = functools.partial(self.run, forward, row=row, options=options, only_stores=only_stores)
            pieces = [
                run(*piece, start=[s + i * most for s in start])
                for i, piece in enumerate(zip(*(x.split(most, 1) for x in inputs), strict=True))
            ]
            return tuple(torch.cat(outputs, 1) for outputs in zip(*pieces, strict=True))
        return self._run_pass(
            forward, inputs, start, row=row, options=options, visible=visible, only_stores=only_stores
        )

    def _run_pass(
        self,
        forward: Forward,
        inputs: Sequence[Tensor],
        start: Sequence[int],
        *,
        row: int,
        options: tuple[Hashable, ...],
        visible: Tensor | None,
        only_stores: bool,
    ) -> tuple[Tensor, ...]:
        rows, width = inputs[0].shape[:2]
        span = max(start) + width
        device = self.runtime.device
        # Unlike a copy from the host, a fill does not wait for the GPU.
        first = torch.full((1,), start[0], device=device) if rows == 1 else torch.tensor(start, device=device)

        tree = []
        if visible is not None:  # Padding gives trees of all sizes few shapes, and so few graphs.
            tree.append(F.pad(visible, (-visible.shape[1] % _GRAPH_WIDTH, 0), value=True).contiguous())

        def call(first: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            mask = tensors[-1] if tree else None
            step = CachedStep(self, first, row=row, width=width, span=span, visible=mask, only_stores=only_stores)
            return forward(step, *tensors[: len(inputs)], *options)

        if self._graphs is None or (width > _GRAPH_WIDTH and not tree) or row > 0:
            return call(first, *inputs, *tree)
        span = min(self.capacity, round_up(span))
        # A key that held the bound method would tie its owner and the graphs' memory into a cycle.
        key = (getattr(forward, "__func__", forward), options, rows, width, span, *(x.shape for x in tree))
        return self._graphs.run(key, call, first, *inputs, *tree)

    def keep(self, start: int, path: Sequence[int]) -> None:
        """Move the slots `start + path[i]` of row 0 together, which turns a branch of a tree into plain context."""
        moves = [(start + place, start + slot) for place, slot in enumerate(path) if place != slot]
        if moves:
            places, slots = torch.tensor(moves, device=self.runtime.device).unbind(1)
            for tensors in self.layers.values():
                for tensor in tensors:
                    tensor.index_copy_(2, places, tensor.index_select(2, slots))

    def copy_row(self, row: int, destination: int | slice, length: int) -> None:
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor[destination, :, :length] = tensor[row, :, :length]

    def move_row(self, row: int, destination: int, length: int) -> None:
        """Put a row of so many tokens in another's place. Its own is then free."""
        for tensors in self.layers.values():
            for tensor in tensors:
                tensor[destination, :, self.shared : length] = tensor[row, :, self.shared : length]

    def snapshot(self, length: int) -> dict[int, list[Tensor]]:
        """Return a copy of the first row's first tokens."""
        return {index: [tensor[0, :, :length].clone() for tensor in tensors] for index, tensors in self.layers.items()}

    def restore(self, snapshot: dict[int, list[Tensor]]) -> None:
        """Put a `snapshot`, from any cache of the same model, at the start of the first row."""
        for index, saved in snapshot.items():
            self._reserve(saved[0].shape[1])
            if index not in self.layers:
                keys, values = (part.new_zeros(self.rows, len(part), self.capacity, part.shape[2]) for part in saved)
                self.layers[index] = keys, values
            for tensor, part in zip(self.layers[index], saved, strict=True):
                tensor[0, :, : part.shape[1]] = part

    def size(self, tokens: int) -> int:
        """Return the bytes that one row of so many tokens takes in the layers that have been written."""
        return tokens * sum(tensor[0, :, 0].nbytes for tensors in self.layers.values() for tensor in tensors)

    def _reserve(self, length: int) -> None:
        if length > self.capacity:
            extra = round_up(length) - self.capacity
            self.capacity += extra
            for index, (keys, values) in self.layers.items():
                self.layers[index] = F.pad(keys, (0, 0, 0, extra)), F.pad(values, (0, 0, 0, extra))
            if self._graphs is not None:
                self._graphs = Graphs()  # The old ones point at the old memory.


def round_up(length: int) -> int:
    """Round up to a power of two, or for a long context to a multiple of 4,096."""
    return min(max(_BUCKET, 1 << (length - 1).bit_length()), length + -length % 4096)


class CachedStep:
    """Attends for one pass over some rows of a cache. Its shapes are fixed, and a tensor says where it writes."""

    def __init__(
        self,
        cache: KVCache,
        start: Tensor,
        *,
        row: int,
        width: int,
        span: int,
        visible: Tensor | None,
        only_stores: bool,
    ) -> None:
        """Take the arguments of `KVCache.run`. `span` is how many of a row's slots the pass may read."""
        self.cache = cache
        self.row = row
        self.start = start
        self.span = span
        self.visible = visible
        self.only_stores = only_stores
        self.shared = cache.shared
        self.slots = start[:, None] + torch.arange(width, device=start.device)
        # In a tree, a token's position is the number of others that it sees.
        self.positions = self.slots if visible is None else self.slots[:, -1:] - (~visible).sum(1)
        self._masks: dict[tuple[int | None, int | None], Mask] = {}

    def storage(
        self, layer: int, kv_heads: int, dim: int, dtype: torch.dtype, value_dim: int | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return a layer's stored keys and values from this step's first row on, allocating them on first use."""
        cache = self.cache
        if layer not in cache.layers:
            rows, length = cache.shape
            keys = torch.zeros(rows, kv_heads, length, dim, dtype=dtype, device=self.start.device)
            cache.layers[layer] = keys, keys.new_zeros(*keys.shape[:-1], value_dim or dim)
        keys, values = cache.layers[layer]
        if keys.dtype != dtype:  # The compiled kernels read raw memory.
            raise TypeError(f"this cache holds {keys.dtype}, not {dtype}: a cache serves one model")
        return (keys[self.row :], values[self.row :]) if self.row else (keys, values)

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values [rows, kv_heads, width, dim], and return all that this step spans."""
        rows, kv_heads, _, dim = keys.shape
        index = self.slots[:, None, :, None]
        storage = self.storage(layer, kv_heads, dim, keys.dtype, values.shape[-1])
        all_keys, all_values = (
            stored[:rows].scatter_(2, index.expand_as(new), new)[:, :, : self.span]
            for stored, new in zip(storage, (keys, values), strict=True)
        )
        return all_keys, all_values

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = self.write(layer.index, keys, values)
        limits = layer.window, layer.chunk
        if limits not in self._masks:
            self._masks[limits] = Mask(self._mask(layer.window, layer.chunk))
        return masked_attention(layer, queries, keys, values=values, mask=self._masks[limits])

    def _mask(self, window: int | None, chunk: int | None) -> Tensor:
        if self.visible is None:
            return causal_mask(self.slots, self.span, window, chunk=chunk)
        size = self.visible.shape[1]
        column = torch.arange(self.span, device=self.start.device) - self.slots[:, -1:] + size - 1
        seen = self.visible[:, column.clamp(0, size - 1)].transpose(0, 1) | (column < 0)[:, None]
        seen = seen & (column < size)[:, None]
        positions = self.positions[..., None]
        limit = window if chunk is None else positions % chunk + 1
        return seen if limit is None else seen & (positions + 1 - seen.cumsum(-1) < limit)


class CachePool:
    """Keeps single-row caches for reuse, so that they and their CUDA graphs outlive a prompt."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._spare: list[KVCache] = []

    def lend(self, owner: Any) -> KVCache:
        """Return a cache, which comes back to the pool when `owner` is dropped."""
        cache = self._spare.pop() if self._spare else KVCache(self.runtime)
        weakref.finalize(owner, self._spare.append, cache)
        return cache
