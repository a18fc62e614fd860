"""Writes replies on our own cache, where one that ends makes way for the next prompt (continuous batching)."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence

import torch

from distill import Document, Prompt, shared_length, strip_marks
from distill.runtime import KVCache, PagedCache
from distill.runtime.paged import PAGE, pages_for
from distill.targets.generation.base import ADMISSIONS, BaseWriter, Reply, ReplyRow, random_stream, stored_form
from distill.targets.generation.trunks import copied_length, find_trunks
from distill.targets.target import Features

_PREFILL_TOKENS = {"cpu": 528, "cuda": 4096}  # On a CPU, the states of a wider pass no longer fit its caches.
_PASS_TOKENS = {"cpu": 32, "cuda": 512}  # A pass over fewer tokens takes about as long.


class ContinuousBatch:
    """Writes replies in one cache. Those in progress fill its first rows.

    One more row holds what new ones copy: the opening of all prompts, such as a system prompt, or a trunk. A prefill
    leaves each prompt's last token to the next step. So it needs no head, and a prompt within a trunk needs no pass.
    """

    def __init__(self, writer: BaseWriter, rows: list[ReplyRow]) -> None:
        self.writer = writer
        self.target = writer.target
        self.device = self.target.runtime.device
        self.any_prompt = rows[0].prompt  # All have its adapter.
        self.shared = shared_length(*(row.prompt[:-1] for row in rows), *{row.trunk[:-1] for row in rows if row.trunk})
        others = [row.prompt for row in rows if not row.trunk]
        found = find_trunks(others, self.shared, least=_PASS_TOKENS[self.device.type])
        for row in rows:
            row.trunk = row.trunk or found.get(row.prompt)
        self.waiting = deque(sorted(rows, key=self._order, reverse=True))
        self.running = list[ReplyRow]()
        self.trunk: Prompt | None = None
        self.longest = max(writer.longest, *(max(len(row.trunk or ()), len(row.prompt)) for row in rows))
        # The CPU's kernels read whole rows, each only as far as it is filled.
        usual = 0 if self.device.type == "cpu" else PAGE
        self.page = usual if writer.page is None else writer.page
        capacity = self.longest + writer.max_new_tokens
        self.slots = min(len(rows), writer.batch_rows(self.page or capacity))
        has_trunks = any(row.trunk for row in rows)
        self.cache = self._open_cache(capacity, copied=self.longest if has_trunks else self.shared)
        self.cache.shared = self.shared
        self.copied_features = torch.empty(0, dtype=torch.bfloat16)
        self._prefill_copied(rows[0].prompt[: self.shared], start=0)

    def write(self, after_step: Callable[[], None]) -> Iterator[Reply]:
        """Yield each reply as it ends."""
        while self.waiting or self.running:
            if count := self._count_admissible():
                self._admit(count)
            else:
                self._decode()
                yield from self._retire()
            after_step()

    def _open_cache(self, capacity: int, copied: int) -> KVCache:
        """Return a cache for rows of up to `capacity` tokens, and for one of `copied` tokens."""
        rows = self.slots + 1 if copied else self.slots
        if not self.page:
            return KVCache(self.target.runtime, rows, capacity)
        for_row = pages_for(capacity, self.page)
        for_copies = pages_for(copied, self.page)
        ample = self.slots * (for_row + 1) + for_copies
        pages = max(for_row + for_copies, min(ample, self.target.rows_that_fit(self.page)))
        return PagedCache(self.target.runtime, rows, pages, page=self.page)

    def _copied(self, row: ReplyRow) -> int:
        """Return how many of a row's tokens are copied, and not read."""
        return copied_length(row.prompt, row.trunk) if row.trunk else self.shared

    def _order(self, row: ReplyRow) -> tuple[Prompt, int]:
        """Keep like trunks together, and the rows with as much to read, so that a prefill has little padding."""
        return row.trunk or (), row.size - self._copied(row)

    def _prefill_copied(self, tokens: Prompt, *, start: int) -> None:
        """Put tokens in the row that others copy, which has the first `start` of them already."""
        if len(tokens) > start:
            self.cache.hold(self.slots, len(tokens))
            features = self._forward([tokens[start:]], start=[start], first_row=self.slots)
            if self.writer.taps is not None:
                self.copied_features = torch.cat([self.copied_features[:start], stored_form(features)[0]])

    def _count_admissible(self) -> int:
        """Return how many waiting prompts to prefill now: some of one trunk, or of none."""
        free = self.slots - len(self.running)
        if not self.waiting or free < max(1, self.slots // ADMISSIONS):
            return 0
        trunk = self.waiting[0].trunk
        alike = list(itertools.takewhile(lambda row: row.trunk == trunk, itertools.islice(self.waiting, free)))
        widths = itertools.accumulate((row.size - self._copied(row) for row in alike), max)
        most = _PREFILL_TOKENS[self.device.type]
        wanted = max(1, sum(count * width <= most for count, width in enumerate(widths, 1)))
        # Each row is left half a page to grow into. A new one may also leave a page almost empty.
        room = self.cache.spare_tokens - len(self.running) * self.page // 2
        if trunk and trunk != self.trunk:
            room -= max(0, len(trunk) - len(self.trunk or ())) + self.page
        needs = itertools.accumulate(row.size + 3 * self.page // 2 for row in alike[:wanted])
        fitting = sum(need <= room for need in needs)
        if not self.running:
            return max(1, fitting)
        return fitting if fitting >= min(wanted, len(self.running) // ADMISSIONS) else 0

    def _admit(self, count: int) -> None:
        """Prefill the first of the waiting prompts, with what they have of their replies."""
        new = [self.waiting.popleft() for _ in range(count)]
        first = len(self.running)
        trunk = new[0].trunk
        if trunk and trunk != self.trunk:
            self._prefill_copied(trunk[:-1], start=copied_length(trunk, self.trunk) if self.trunk else self.shared)
            self.trunk = trunk
        start = list(map(self._copied, new))
        for place, (row, length) in enumerate(zip(new, start, strict=True), first):
            self.cache.hold(place, row.size)
            row.features = [self.copied_features[:length]]
        place = first
        for length, run in itertools.groupby(start):
            places = slice(place, place + len(list(run)))
            if length:
                self.cache.copy_row(self.slots, places, length)
            place = places.stop
        self._prefill(new, start=start, first_row=first)
        self.running += new

    def _prefill(self, rows: list[ReplyRow], *, start: list[int], first_row: int) -> None:
        """Read each row's tokens from its `start` on, but for the last."""
        tokens = [(*row.prompt, *row.reply)[at:-1] for row, at in zip(rows, start, strict=True)]
        while tokens and not tokens[-1]:
            tokens.pop()
        if tokens:
            features = self._forward(tokens, start=start[: len(tokens)], first_row=first_row)
            self.writer.keep_features(rows, features, [slice(0, len(row)) for row in tokens])

    def _decode(self) -> None:
        """Add a token to every running reply. If the pages run out, the shortest wait, and are later read anew."""
        rows = self.running
        while not all(self.cache.hold(index, row.size) for index, row in enumerate(rows)):
            index = min(range(len(rows)), key=lambda index: rows[index].size)
            self.waiting.appendleft(rows[index])
            self._free_row(index)
        # Idle rows round the batch up to a size that has a CUDA graph already.
        idle = min(self.slots - len(rows), -len(rows) % max(8, self.slots // 4))
        idle = idle if self.target.runtime.cuda_graphs else 0
        tokens = [(row.reply or row.prompt)[-1:] for row in rows] + [[0]] * idle
        start = [row.size - 1 for row in rows] + [0] * idle
        self.writer.extend(rows, self._forward(tokens, start=start, first_row=0), [slice(0, 1)] * len(rows))

    def _retire(self) -> Iterator[Reply]:
        """Yield the replies that have ended, and free their rows."""
        rows = self.running
        for index in reversed(range(len(rows))):
            if self.writer.has_ended(rows[index]):
                yield self.writer.result(rows[index])
                if not self._start_next_turn(index):
                    self._free_row(index)

    def _free_row(self, index: int) -> None:
        """Drop a running reply. The last one fills the gap, so that the batch stays one slice of the cache."""
        self.running[index].features = []
        self.cache.hold(index, 0)
        last = self.running.pop()
        if index < len(self.running):
            self.running[index] = last
            self.cache.move_row(len(self.running), index, last.size - 1)

    def _start_next_turn(self, index: int) -> bool:
        """Reuse a finished row's KV cache for the next turn of its dialogue. Return whether one started."""
        row = self.running[index]
        if not (self.writer.follow and row.is_turn):
            return False
        done = Document(row.prompt, tuple(row.reply))
        prompt = self.writer.follow(done)
        # A turn that the cache was not made for, by its length or its opening, is left to a later call.
        if not prompt or len(prompt) > self.longest or shared_length(prompt[:-1], row.prompt) < self.shared:
            return False
        following = ReplyRow(prompt, random_stream(self.writer.seed, prompt), trunk=prompt, is_turn=True)
        if not self.cache.hold(index, len(prompt)):
            self.waiting.appendleft(following)
            return False
        start = shared_length(strip_marks(prompt[:-1]), done.tokens)
        self.running[index] = following
        self._prefill([following], start=[start], first_row=index)
        return True

    def _forward(self, tokens: Sequence[Sequence[int]], *, start: list[int], first_row: int) -> Features:
        """Run the target on the tokens of neighbouring rows."""
        width = max(map(len, tokens))
        # What padding writes to the cache lies past the row's end, and is overwritten before anything reads it.
        padded = torch.tensor([strip_marks(row) + [0] * (width - len(row)) for row in tokens], device=self.device)
        self.target.adapt(self.any_prompt)
        return self.target.forward(self.cache, padded, start, taps=self.writer.taps or (), row=first_row)
