"""Writes replies on the general path. New prompts are read in a cache of their own, which then joins the running one.

Where transformers' cache does not allow that, a wave runs until all its replies have ended.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator

import torch

from distill import image_key
from distill.targets.general import ModelCache
from distill.targets.generation.base import ADMISSIONS, BaseWriter, Reply, ReplyRow

_WAVE_TOKENS = 32768  # Of the prompts that are read in a single pass.


def write_in_waves(writer: BaseWriter, rows: list[ReplyRow], after_step: Callable[[], None]) -> Iterator[Reply]:
    """Write the replies in batches of prompts of like length."""

    def kind(row: ReplyRow) -> tuple[bool, int]:
        """Tell apart the prompts that cannot share a pass."""
        return image_key(row.prompt) is None, 0 if writer.target.pads else len(row.prompt)

    rows = sorted(rows, key=lambda row: (kind(row), len(row.prompt)), reverse=True)
    for _, alike in itertools.groupby(rows, kind):
        waiting = deque(alike)
        while waiting:
            yield from _Wave(writer, waiting).write(after_step)


class _Wave:
    """Writes replies in one cache. It takes the prompts from `waiting`, which has the longest first."""

    def __init__(self, writer: BaseWriter, waiting: deque[ReplyRow]) -> None:
        self.writer = writer
        self.target = writer.target
        self.waiting = waiting
        self.running = list[ReplyRow]()
        self.cache: ModelCache = self.target.new_cache()
        self.capacity = waiting[0].size + writer.max_new_tokens
        self.slots = writer.batch_rows(self.capacity)
        self.is_open = True  # Whether more prompts may join.

    def write(self, after_step: Callable[[], None]) -> Iterator[Reply]:
        """Yield each reply as it ends."""
        while (count := self._count_admissible()) or self.running:
            if count:
                self._admit(count)
            else:
                self._decode()
            yield from self._retire()
            after_step()

    def _count_admissible(self) -> int:
        free = self.slots - len(self.running)
        if not (self.is_open and self.waiting) or free < max(1, self.slots // ADMISSIONS):
            return 0
        longest = self.waiting[0].size
        if 2 * (longest + self.writer.max_new_tokens) < self.capacity:  # They would be mostly padding.
            return 0
        return min(free, len(self.waiting), max(1, _WAVE_TOKENS // longest))

    def _admit(self, count: int) -> None:
        new = [self.waiting.popleft() for _ in range(count)]
        cache = self.target.new_cache()
        features = self.target.prefill_rows(cache, [row.prompt for row in new], self.writer.taps or ())
        width = features.final.shape[1]
        self.writer.extend(new, features, [slice(width - len(row.prompt), width) for row in new])
        self.is_open = self.target.pads and cache.can_join
        if self.running:
            self.cache.join(cache, (len(self.running), count))
        else:
            self.cache = cache
        self.running += new

    def _decode(self) -> None:
        rows = self.running
        self.target.adapt(rows[0].prompt)
        tokens = torch.tensor([row.reply[-1:] for row in rows], device=self.target.runtime.device)
        features = self.target.forward(self.cache, tokens, [self.cache.length] * len(rows), taps=self.writer.taps or ())
        self.writer.extend(rows, features, [slice(0, 1)] * len(rows))

    def _retire(self) -> Iterator[Reply]:
        """Yield the replies that have ended, and drop their rows and the padding that the others had for them."""
        rows = self.running
        yield from (self.writer.result(row) for row in rows if self.writer.has_ended(row))
        going = [index for index, row in enumerate(rows) if not self.writer.has_ended(row)]
        self.running = [rows[index] for index in going]
        if 0 < len(going) < len(rows):
            self.cache.select(torch.tensor(going, device=self.target.runtime.device))
            if self.is_open:
                self.cache.trim(max(row.size for row in self.running) - 1)
