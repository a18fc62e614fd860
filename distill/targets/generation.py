"""Generates the target's replies to training prompts."""

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from distill import Document, Prompt, digest, image_key, shared_length
from distill.runtime import KVCache
from distill.sampling import Sampling, argmax, draw
from distill.targets.target import Features, Target

_PREFILL_TOKENS = 4096
_FIRST_STAGE = 512  # Tokens a row. Each later stage has twice as many.
_WAVE_TOKENS = 32768  # Of the prompts of one wave, which are read in a single pass.


@dataclass
class _Row:
    prompt: Prompt
    random: random.Random  # Seeded by the prompt, so that a reply does not depend on its neighbours.
    reply: list[int] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    trunk: Prompt | None = None  # The prompt of its dialogue that holds the most history. It then keeps no features.

    @property
    def size(self) -> int:
        """Return the tokens that the cache needs room for at this row's next step."""
        return max(len(self.prompt) + len(self.reply), len(self.trunk or ()))

    @property
    def cached(self) -> int:
        return len(self.prompt) + len(self.reply) - 1

    def order(self) -> tuple[int, int]:
        return self.size, hash(self.trunk or ())


@dataclass
class ReplyWriter:
    """Writes many replies at once by continuous batching: a finished row makes way for the next prompt."""

    target: Target
    sampling: Sampling
    max_new_tokens: int
    seed: int = 0
    batch_size: int | None = None
    taps: tuple[int, ...] | None = None  # None keeps no features.
    stops: frozenset[int] = frozenset()  # Stop tokens besides the target's own.
    staged: bool = False  # Whether to begin with many short rows where memory limits the batch, and continue the rest.
    trunks: Mapping[Prompt, Prompt] = field(default_factory=dict)  # For turns of a dialogue: its longest prompt.
    follow: Callable[[Document], Prompt | None] | None = None  # Gives such a turn's next, which is written too.
    longest: int = 0  # The most tokens that a prompt from `follow` is expected to have.

    @property
    def setting(self) -> dict[str, Any]:
        """Return everything that a reply depends on, besides its prompt's ids."""
        return {
            "weights": self.target.pretrained.fingerprint,
            "dtype": str(self.target.runtime.dtype),
            "stop_tokens": sorted(self.target.stop_tokens | self.stops),
            "max_new_tokens": self.max_new_tokens,
            "sampling": None if self.sampling.greedy else asdict(self.sampling) | {"seed": self.seed},
        } | ({"products": self.target.products} if self.target.products else {})

    def write(
        self, prompts: Sequence[Prompt], after_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Document, Tensor | None]]:
        """Yield each document as its reply ends, with any features in stored form [tokens, (taps + 1) * hidden]."""
        repeats = Counter[Prompt]()
        if self.target.is_general:
            for wave in self._waves(prompts):
                yield from self._write_wave([self._row(prompt, repeats) for prompt in wave], after_step)
            return
        # Prompts of like length prefill with little padding, and the turns of a dialogue stay together.
        rows = sorted((self._row(prompt, repeats) for prompt in prompts), key=_Row.order, reverse=True)
        limit = _FIRST_STAGE
        while rows:
            capacity = max(self.longest, *(len(row.trunk or row.prompt) for row in rows)) + self.max_new_tokens
            if self.staged and limit < capacity and self.rows_for(limit) > self.rows_for(capacity):
                capacity = limit
            now = [row for row in rows if row.size < capacity]
            rows = [row for row in rows if row.size >= capacity]
            if now:
                rows += yield from self._write_batch(now, capacity, after_step)
            rows = sorted(rows, key=_Row.order, reverse=True)
            limit = 2 * limit

    def rows_for(self, capacity: int) -> int:
        """Return `batch_size` if it is set, or else as many rows as keep the device busy and fit in memory."""
        busy = 256 if self.target.runtime.device.type == "cuda" else 128 if self.target.products == "bf16" else 36
        return self.batch_size or min(busy, self.target.rows_that_fit(capacity))

    def _write_batch(
        self, given: list[_Row], capacity: int, after_step: Callable[[], None]
    ) -> Generator[tuple[Document, Tensor | None], None, list[_Row]]:
        """Write replies in a cache of `capacity` tokens a row. Return those that outgrow it, to be continued."""
        slots = min(len(given), self.rows_for(capacity))
        waiting = deque(given)
        trunk = None
        cache = KVCache(self.target.runtime, slots + any(row.trunk for row in given), capacity)  # The last has a trunk.
        shared, shared_features = self._prefill_shared(cache, [row.prompt for row in given])
        rows = list[_Row]()
        outgrown = list[_Row]()
        while waiting or rows:
            free = slots - len(rows)
            if waiting and free >= max(1, slots // 16):
                first = waiting[0]
                most = free if first.trunk else min(free, max(1, _PREFILL_TOKENS // first.size))
                alike = itertools.takewhile(lambda row: row.trunk == first.trunk, itertools.islice(waiting, most))  # noqa: B023
                new = [waiting.popleft() for _ in list(alike)]
                start = [min(shared_length(r.prompt, r.trunk), len(r.prompt) - 1) if r.trunk else shared for r in new]
                if first.trunk and first.trunk != trunk:
                    trunk = first.trunk
                    self.target.forward(cache, torch.tensor([trunk], device=self.target.runtime.device), [0], (), slots)
                for place, (row, length) in enumerate(zip(new, start, strict=True), len(rows)):
                    row.features = [*shared_features]
                    if row.trunk:
                        cache.copy_row(slots, place, length)
                tokens: list[Sequence[int]] = [(*r.prompt, *r.reply)[at:] for r, at in zip(new, start, strict=True)]
                self._advance(cache, new, tokens, start, len(rows))
                rows += new
            else:
                tokens = [row.reply[-1:] for row in rows]
                start = [row.cached for row in rows]
                # Idle rows round the batch up to a size that has a CUDA graph already.
                idle = min(free, -len(rows) % max(8, slots // 4)) if self.target.runtime.cuda_graphs else 0
                self._advance(cache, rows, tokens + [[0]] * idle, start + [shared] * idle, 0)
            for index in reversed(range(len(rows))):
                while self._has_ended(rows[index]):
                    yield self._finished(rows[index])
                    if not self._go_on(cache, rows, index, shared, capacity):
                        break
                if self._has_ended(row := rows[index]) or row.size > capacity:
                    outgrown += [] if self._has_ended(row) else [row]
                    row.features = []
                    if (last := rows.pop()) is not row:  # The last row fills the gap, so the batch stays one slice.
                        rows[index] = last
                        cache.copy_row(len(rows), index, last.cached)
            after_step()
        return outgrown

    def _go_on(self, cache: KVCache, rows: list[_Row], index: int, shared: int, capacity: int) -> bool:
        """Begin the next turn of a finished row's dialogue in the same row, which holds its history. Return if so."""
        done = Document(rows[index].prompt, tuple(rows[index].reply))
        prompt = self.follow(done) if self.follow and rows[index].trunk else None
        if not prompt or len(prompt) >= capacity or (start := shared_length(prompt[:-1], done.tokens)) < shared:
            return False
        rows[index] = _Row(prompt, self._stream(prompt, Counter()), trunk=prompt)
        self._advance(cache, [rows[index]], [prompt[start:]], [start], index)
        return True

    def _row(self, prompt: Prompt, repeats: Counter[Prompt]) -> _Row:
        return _Row(prompt, self._stream(prompt, repeats), trunk=self.trunks.get(prompt))

    def _waves(self, prompts: Sequence[Prompt]) -> Iterator[list[Prompt]]:
        """Group prompts of like length. transformers' cache takes no new rows, so a batch runs until all have ended."""

        def kind(prompt: Prompt) -> tuple[bool, int]:
            return image_key(prompt) is None, 0 if self.target.pads else len(prompt)

        for _, alike in itertools.groupby(sorted(prompts, key=lambda p: (kind(p), len(p)), reverse=True), kind):
            waiting = deque(alike)
            while waiting:
                rows = min(self.rows_for(len(waiting[0]) + self.max_new_tokens), _WAVE_TOKENS // len(waiting[0]))
                yield [waiting.popleft() for _ in range(min(max(1, rows), len(waiting)))]

    def _write_wave(self, rows: list[_Row], after_step: Callable[[], None]) -> Iterator[tuple[Document, Tensor | None]]:
        target = self.target
        cache = self.target.new_cache()
        taps = self.taps or ()
        features = target.prefill_rows(cache, [row.prompt for row in rows], taps)
        spans = [slice(features.final.shape[1] - len(row.prompt), features.final.shape[1]) for row in rows]
        while True:
            self._extend(rows, features, spans)
            yield from (self._finished(row) for row in rows if self._has_ended(row))
            after_step()
            if not (going := [index for index, row in enumerate(rows) if not self._has_ended(row)]):
                return
            if len(going) < len(rows):
                cache.select(torch.tensor(going, device=target.runtime.device))
            rows = [rows[index] for index in going]
            spans = [slice(0, 1)] * len(going)
            tokens = torch.tensor([row.reply[-1:] for row in rows], device=target.runtime.device)
            features = target.forward(cache, tokens, [cache.length] * len(rows), taps)

    def _stream(self, prompt: Prompt, repeats: Counter[Prompt]) -> random.Random:
        """Return the random stream for a prompt's reply. A prompt that comes again gets another stream."""
        repeats[prompt] += 1
        return random.Random(digest([self.seed, prompt, *([repeats[prompt]] if repeats[prompt] > 1 else [])]))

    def _prefill_shared(self, cache: KVCache, prompts: Sequence[Prompt]) -> tuple[int, list[Tensor]]:
        """Read the prompts' common opening, such as a system prompt, once for all rows."""
        opening = prompts[0][: shared_length(*(prompt[:-1] for prompt in prompts))]
        if not opening:
            return 0, []
        tokens = torch.tensor([opening], device=self.target.runtime.device)
        features = self.target.forward(cache, tokens, [0], self.taps or ())
        cache.copy_row(0, slice(1, None), len(opening))
        return len(opening), [stored_form(features)[0]]

    def _advance(
        self, cache: KVCache, rows: list[_Row], tokens: Sequence[Sequence[int]], start: list[int], first_row: int
    ) -> None:
        """Read each row's tokens and append the next one to its reply."""
        device = self.target.runtime.device
        width = max(map(len, tokens))
        # What padding writes to the cache lies past the row's end, and is overwritten before anything reads it.
        padded = torch.tensor([[*row, *[0] * (width - len(row))] for row in tokens], device=device)
        features = self.target.forward(cache, padded, start, self.taps or (), first_row)
        self._extend(rows, features, [slice(0, len(row)) for row in tokens[: len(rows)]])

    def _extend(self, rows: list[_Row], features: Features, spans: list[slice]) -> None:
        """Append a token to each reply, from the features of a pass. `spans` tell each row's tokens from padding."""
        device = self.target.runtime.device
        logits = self.target.logits(features.final[range(len(rows)), [span.stop - 1 for span in spans]])
        if self.sampling.greedy:
            chosen = argmax(logits)
        else:
            uniforms = torch.tensor([row.random.random() for row in rows], dtype=torch.float64, device=device)
            chosen = draw(self.sampling.probabilities(logits), uniforms)
        for row, token in zip(rows, chosen.tolist(), strict=True):
            row.reply.append(token)
        if self.taps is not None:
            for row, stored, span in zip(rows, stored_form(features), spans, strict=False):
                row.features += [] if row.trunk else [stored[span]]

    def _has_ended(self, row: _Row) -> bool:
        return row.reply[-1] in self.target.stop_tokens | self.stops or len(row.reply) == self.max_new_tokens

    def _finished(self, row: _Row) -> tuple[Document, Tensor | None]:
        features = None if self.taps is None or row.trunk else torch.cat(row.features)
        return Document(row.prompt, tuple(row.reply)), features


def stored_form(features: Features) -> Tensor:
    """Return the taps and the final state side by side, in bf16 on the host."""
    return torch.cat(features, -1).to(torch.bfloat16).cpu()
