"""Provides a KV cache for many rows of unlike lengths, which take pages from one pool as they grow.

A step attends to the pages where they lie, so it reads each once, and no row pays for the length of another.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distill.runtime.attention import Layer, causal_mask
from distill.runtime.cache import CachedStep, Forward, KVCache, round_up
from distill.runtime.device import Runtime
from distill.runtime.pieces import ALIGNMENT, Pieces

PAGE = 128  # Tokens. It is what the fused kernel reads at a time.
_POOL_STEPS = 16  # A step reads the pool up to one of so many marks, each of which needs its own graphs.
_LEAST_SPAN = 2048  # A narrower table saves less time than its graphs take to record.


def pages_for(tokens: int, page: int) -> int:
    return -(-tokens // page)


class PagedCache(KVCache):
    """Holds each layer as [pages, kv_heads, page, dim]. A row has to `hold` room before a pass writes to it.

    Page 0 belongs to no row. It takes what padding writes, and no query sees it.
    """

    def __init__(self, runtime: Runtime, rows: int, pages: int, *, page: int = PAGE) -> None:
        if page % ALIGNMENT:
            raise ValueError(f"a page of {page} tokens is no multiple of {ALIGNMENT}")
        super().__init__(runtime, rows, capacity=0)
        self.page = page
        self._table = np.zeros((rows, 0), np.int64)  # Each row's pages, and then zeros.
        self._counts = [0] * rows
        self._is_free = np.arange(pages + 1) > 0

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._is_free), self.page

    @property
    def spare_tokens(self) -> float:
        return int(self._is_free.sum()) * self.page

    def hold(self, row: int, length: int) -> bool:
        held = self._counts[row]
        needed = pages_for(length, self.page)
        if needed > held:
            pages = np.flatnonzero(self._is_free)[: needed - held]
            if len(pages) < needed - held:
                return False
            self._reserve(length)
            self._table[row, held:needed] = pages
            self._is_free[pages] = False
        elif needed < held:
            self._is_free[self._table[row, needed:held]] = True
            self._table[row, needed:held] = 0
        self._counts[row] = needed
        return True

    def move_row(self, row: int, destination: int, length: int) -> None:
        self.hold(destination, 0)
        self._table[destination] = self._table[row]
        self._counts[destination] = self._counts[row]
        self._table[row] = 0
        self._counts[row] = 0

    def copy_row(self, row: int, destination: int | slice, length: int) -> None:
        count = pages_for(length, self.page)
        places = self._table[destination, :count]
        self.copy_pages(np.broadcast_to(self._table[row, :count], places.shape).flatten(), places.flatten())

    def copy_pages(self, pages: NDArray[np.int64], places: NDArray[np.int64]) -> None:
        if len(pages):
            sources, destinations = torch.tensor(np.stack([pages, places]), device=self.runtime.device)
            for tensors in self.layers.values():
                for tensor in tensors:
                    tensor[destinations] = tensor[sources]

    def _reserve(self, length: int) -> None:
        if length > self.capacity:
            self.capacity = round_up(max(length, _LEAST_SPAN))
            self._table = np.pad(self._table, [(0, 0), (0, pages_for(self.capacity, self.page) - self._table.shape[1])])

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
        if visible is not None or only_stores:
            raise ValueError("a paged cache serves a target's chains alone")
        rows, width = inputs[0].shape[:2]
        span = max(start) + width
        is_step = width == 1 and row == 0
        extent = self._close_gaps() if is_step else None
        graphs = self._graphs if is_step else None
        columns = pages_for(span if graphs is None else round_up(max(span, _LEAST_SPAN)), self.page)
        # One copy takes the positions and the table to the device.
        layout = torch.tensor(np.c_[start, self._table[row : row + rows, :columns]], device=self.runtime.device)

        def call(layout: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
            step = PagedStep(self, layout[:, 0], layout[:, 1:], width=width, extent=extent)
            return forward(step, *tensors, *options)

        if graphs is None:
            return call(layout, *inputs)
        key = getattr(forward, "__func__", forward), options, rows, columns, extent
        return graphs.run(key, call, layout, *inputs)

    def _close_gaps(self) -> int:
        """Return how many of the pool's first pages a step reads. Move the last into gaps, if that makes it fewer."""
        total = len(self._is_free)
        taken = np.flatnonzero(~self._is_free)
        extent = min(total, len(taken) + -len(taken) % pages_for(total, _POOL_STEPS))
        if taken[-1] >= extent:
            pages = taken[taken >= len(taken)]
            gaps = np.flatnonzero(self._is_free)[: len(pages)]
            self.copy_pages(pages, gaps)
            numbers = np.arange(total)
            numbers[pages] = gaps
            self._table = numbers[self._table]
            self._is_free = np.arange(total) >= len(taken)
        return extent


class PagedStep(CachedStep):
    """Attends for one pass over rows whose pages a table [rows, n] names."""

    def __init__(self, cache: PagedCache, start: Tensor, table: Tensor, *, width: int, extent: int | None) -> None:
        """With an `extent`, attend to so many of the pool's first pages in place. Otherwise gather each row's."""
        span = table.shape[1] * cache.page
        super().__init__(cache, start, row=0, width=width, span=span, visible=None, only_stores=False)
        self.table = table.contiguous()
        self.extent = extent
        self._pages = self.table.gather(1, self.slots // cache.page)
        self._offsets = self.slots % cache.page
        self._pieces: dict[tuple[int | None, int | None], Pieces] = {}

    def write(self, layer: int, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values [rows, kv_heads, width, dim]. Return the pool's extent, or else each row's own."""
        _, kv_heads, _, dim = keys.shape
        all_keys, all_values = self.storage(layer, kv_heads, dim, keys.dtype, values.shape[-1])
        all_keys[self._pages, :, self._offsets] = keys.transpose(1, 2)
        all_values[self._pages, :, self._offsets] = values.transpose(1, 2)
        if self.extent is None:
            return self._gather(all_keys), self._gather(all_values)
        return all_keys[: self.extent], all_values[: self.extent]

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.extent is None:
            return super().attend(layer, queries, keys, values)
        keys, values = self.write(layer.index, keys, values)
        limits = layer.window, layer.chunk
        if limits not in self._pieces:
            by_row = causal_mask(self.slots, self.span, layer.window, chunk=layer.chunk)
            by_page = by_row.view(self.table.numel(), 1, -1)[self._entries]
            by_page[0].fill_(False)
            self._pieces[limits] = Pieces(self.table, by_page)
        return self._pieces[limits].attend(layer, queries.index_select(0, self._owners), keys, values)

    def _gather(self, pool: Tensor) -> Tensor:
        pages = pool.transpose(0, 1).index_select(1, self.table.flatten())
        return pages.view(len(pages), len(self.table), self.span, -1).transpose(0, 1)

    @cached_property
    def _entries(self) -> Tensor:
        """Return each page's place in the flat table. What is computed for a page of no row here is never used."""
        places = torch.arange(self.table.numel(), device=self.table.device)
        return places.new_zeros(self.extent or 0).scatter_(0, self.table.flatten(), places)

    @cached_property
    def _owners(self) -> Tensor:
        return self._entries // self.table.shape[1]
