"""Writes the target's replies to many prompts at once.

On our static cache, a finished reply makes way for the next prompt (continuous batching). transformers' cache takes no
new rows, so on the general path a batch runs until all its replies have ended (a wave).
"""

import itertools
import random
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from distill import Document, Prompt, digest, image_key, shared_length
from distill.runtime import KVCache
from distill.sampling import Sampling, argmax, draw
from distill.targets.target import Features, Target

_PREFILL_TOKENS = 4096
FIRST_STAGE = 512  # Tokens a row. Each later stage has twice as many.
_WAVE_TOKENS = 32768  # Of the prompts of one wave, which are read in a single pass.

Reply = tuple[Document, Tensor | None]  # With any features in stored form [tokens, (taps + 1) * hidden].


@dataclass
class _Row:
    """Holds a reply that is being written."""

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
    """Holds the settings of replies, and writes them in the way that suits the target."""

    target: Target
    sampling: Sampling
    max_new_tokens: int
    _: KW_ONLY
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
        setting = {
            "weights": self.target.pretrained.fingerprint,
            "dtype": str(self.target.runtime.dtype),
            "stop_tokens": sorted(self.target.stop_tokens | self.stops),
            "max_new_tokens": self.max_new_tokens,
            "sampling": None if self.sampling.greedy else asdict(self.sampling) | {"seed": self.seed},
        }
        if self.target.products:
            setting["products"] = self.target.products
        return setting

    def write(self, prompts: Sequence[Prompt], after_step: Callable[[], None] = lambda: None) -> Iterator[Reply]:
        """Yield each reply as it ends. `after_step` is called after every pass of the target."""
        repeats = Counter[Prompt]()
        rows = []
        for prompt in prompts:
            repeats[prompt] += 1
            rows.append(_Row(prompt, _random_stream(self.seed, prompt, repeats[prompt]), trunk=self.trunks.get(prompt)))
        write_rows = _write_in_waves if self.target.is_general else _write_continuously
        yield from write_rows(self, rows, after_step)

    def batch_rows(self, capacity: int) -> int:
        """Return `batch_size` if it is set, or else as many rows as keep the device busy and fit in memory."""
        on_cpu = 128 if self.target.products == "bf16" else 36
        busy = 256 if self.target.runtime.device.type == "cuda" else on_cpu
        return self.batch_size or min(busy, self.target.rows_that_fit(capacity))

    def extend(self, rows: list[_Row], features: Features, spans: list[slice]) -> None:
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
                if not row.trunk:
                    row.features.append(stored[span])

    def has_ended(self, row: _Row) -> bool:
        last = row.reply[-1]
        return last in self.target.stop_tokens or last in self.stops or len(row.reply) == self.max_new_tokens

    def result(self, row: _Row) -> Reply:
        features = None if self.taps is None or row.trunk else torch.cat(row.features)
        return Document(row.prompt, tuple(row.reply)), features


def _random_stream(seed: int, prompt: Prompt, repeat: int = 1) -> random.Random:
    """Return the random stream for a prompt's reply. A prompt that comes again gets another stream."""
    return random.Random(digest([seed, prompt] if repeat == 1 else [seed, prompt, repeat]))


def _write_continuously(writer: ReplyWriter, rows: list[_Row], after_step: Callable[[], None]) -> Iterator[Reply]:
    """Write all replies in one batch, or if the writer is `staged`, in batches of ever fewer and longer rows."""
    limit = FIRST_STAGE
    while rows:
        # Prompts of like length prefill with little padding, and the turns of a dialogue stay together.
        rows = sorted(rows, key=_Row.order, reverse=True)
        capacity = max(writer.longest, *(len(row.trunk or row.prompt) for row in rows)) + writer.max_new_tokens
        if writer.staged and limit < capacity and writer.batch_rows(limit) > writer.batch_rows(capacity):
            capacity = limit
        fitting = [row for row in rows if row.size < capacity]
        rows = [row for row in rows if row.size >= capacity]
        if fitting:
            rows += yield from _ContinuousBatch(writer, fitting, capacity).write(after_step)
        limit *= 2


class _ContinuousBatch:
    """Writes replies in one cache of `capacity` tokens a row. The replies in progress fill its first rows."""

    def __init__(self, writer: ReplyWriter, rows: list[_Row], capacity: int) -> None:
        self.writer = writer
        self.target = writer.target
        self.capacity = capacity
        self.slots = min(len(rows), writer.batch_rows(capacity))
        self.waiting = deque(rows)
        self.running = list[_Row]()
        self.outgrown = list[_Row]()
        self.trunk: Prompt | None = None  # What one more row of the cache holds, for a dialogue's turns to copy from.
        has_trunks = any(row.trunk for row in rows)
        self.cache = KVCache(self.target.runtime, self.slots + 1 if has_trunks else self.slots, capacity)
        self.shared, self.shared_features = self._prefill_shared([row.prompt for row in rows])

    def write(self, after_step: Callable[[], None]) -> Generator[Reply, None, list[_Row]]:
        """Yield each reply as it ends. Return those that outgrow the cache, to be continued."""
        while self.waiting or self.running:
            free = self.slots - len(self.running)
            if self.waiting and free >= max(1, self.slots // 16):
                self._admit(free)
            else:
                self._decode(free)
            yield from self._retire()
            after_step()
        return self.outgrown

    def _prefill_shared(self, prompts: Sequence[Prompt]) -> tuple[int, list[Tensor]]:
        """Read the prompts' common opening, such as a system prompt, once. Return its length and its features."""
        opening = prompts[0][: shared_length(*(prompt[:-1] for prompt in prompts))]
        if not opening:
            return 0, []
        tokens = torch.tensor([opening], device=self.target.runtime.device)
        features = self.target.forward(self.cache, tokens, [0], taps=self.writer.taps or ())
        self.cache.copy_row(0, slice(1, None), len(opening))
        return len(opening), [stored_form(features)[0]]

    def _admit(self, free: int) -> None:
        """Prefill up to `free` of the waiting prompts: some turns of one dialogue, or prompts of none."""
        trunk = self.waiting[0].trunk
        most = free if trunk else min(free, max(1, _PREFILL_TOKENS // self.waiting[0].size))
        new = list[_Row]()
        while self.waiting and len(new) < most and self.waiting[0].trunk == trunk:
            new.append(self.waiting.popleft())
        start = self._copy_histories(new, trunk) if trunk else [self.shared] * len(new)
        for row in new:
            row.features = [*self.shared_features]
        tokens = [(*row.prompt, *row.reply)[at:] for row, at in zip(new, start, strict=True)]
        self._advance(new, tokens, start=start, first_row=len(self.running))
        self.running += new

    def _copy_histories(self, new: list[_Row], trunk: Prompt) -> list[int]:
        """Give the next free rows what their prompts share with the trunk, and return how many tokens that is."""
        if trunk != self.trunk:
            self.trunk = trunk
            tokens = torch.tensor([trunk], device=self.target.runtime.device)
            self.target.forward(self.cache, tokens, [0], taps=(), row=self.slots)
        lengths = [min(shared_length(row.prompt, trunk), len(row.prompt) - 1) for row in new]
        for place, length in enumerate(lengths, len(self.running)):
            self.cache.copy_row(self.slots, place, length)
        return lengths

    def _decode(self, free: int) -> None:
        """Add a token to every running reply."""
        rows = self.running
        # Idle rows round the batch up to a size that has a CUDA graph already.
        idle = min(free, -len(rows) % max(8, self.slots // 4)) if self.target.runtime.cuda_graphs else 0
        tokens = [row.reply[-1:] for row in rows] + [[0]] * idle
        start = [row.cached for row in rows] + [self.shared] * idle
        self._advance(rows, tokens, start=start, first_row=0)

    def _retire(self) -> Iterator[Reply]:
        """Yield the replies that have ended, and free their rows and those that have outgrown the cache."""
        rows = self.running
        has_ended = self.writer.has_ended
        for index in reversed(range(len(rows))):
            while has_ended(rows[index]):
                yield self.writer.result(rows[index])
                if not self._start_next_turn(index):
                    break
            row = rows[index]
            if has_ended(row):
                self._free_row(index)
            elif row.size > self.capacity:
                self.outgrown.append(row)
                self._free_row(index)

    def _free_row(self, index: int) -> None:
        """Drop a running reply. The last one fills the gap, so that the batch stays one slice of the cache."""
        self.running[index].features = []
        last = self.running.pop()
        if index < len(self.running):
            self.running[index] = last
            self.cache.copy_row(len(self.running), index, last.cached)

    def _start_next_turn(self, index: int) -> bool:
        """Reuse a finished row's KV cache for the next turn of its dialogue. Return whether one started."""
        row = self.running[index]
        if not (self.writer.follow and row.trunk):
            return False
        done = Document(row.prompt, tuple(row.reply))
        prompt = self.writer.follow(done)
        if not prompt or len(prompt) >= self.capacity:
            return False
        start = shared_length(prompt[:-1], done.tokens)
        if start < self.shared:  # It would overwrite the opening, which the row's next prompt relies on.
            return False
        self.running[index] = _Row(prompt, _random_stream(self.writer.seed, prompt), trunk=prompt)
        self._advance([self.running[index]], [prompt[start:]], start=[start], first_row=index)
        return True

    def _advance(self, rows: list[_Row], tokens: Sequence[Sequence[int]], *, start: list[int], first_row: int) -> None:
        """Read each row's tokens and append the next one to its reply."""
        width = max(map(len, tokens))
        # What padding writes to the cache lies past the row's end, and is overwritten before anything reads it.
        padded = torch.tensor([[*row, *[0] * (width - len(row))] for row in tokens], device=self.target.runtime.device)
        features = self.target.forward(self.cache, padded, start, taps=self.writer.taps or (), row=first_row)
        self.writer.extend(rows, features, [slice(0, len(row)) for row in tokens[: len(rows)]])


def _write_in_waves(writer: ReplyWriter, rows: list[_Row], after_step: Callable[[], None]) -> Iterator[Reply]:
    """Write the replies in batches of prompts of like length."""

    def kind(row: _Row) -> tuple[bool, int]:
        """Tell apart the prompts that cannot share a pass."""
        return image_key(row.prompt) is None, 0 if writer.target.pads else len(row.prompt)

    rows = sorted(rows, key=lambda row: (kind(row), len(row.prompt)), reverse=True)
    for _, alike in itertools.groupby(rows, kind):
        waiting = deque(alike)
        while waiting:
            longest = len(waiting[0].prompt)
            most = max(1, min(writer.batch_rows(longest + writer.max_new_tokens), _WAVE_TOKENS // longest))
            yield from _write_wave(writer, [waiting.popleft() for _ in range(min(most, len(waiting)))], after_step)


def _write_wave(writer: ReplyWriter, rows: list[_Row], after_step: Callable[[], None]) -> Iterator[Reply]:
    target = writer.target
    cache = target.new_cache()
    taps = writer.taps or ()
    features = target.prefill_rows(cache, [row.prompt for row in rows], taps)
    width = features.final.shape[1]
    spans = [slice(width - len(row.prompt), width) for row in rows]
    while True:
        writer.extend(rows, features, spans)
        yield from (writer.result(row) for row in rows if writer.has_ended(row))
        after_step()
        going = [index for index, row in enumerate(rows) if not writer.has_ended(row)]
        if not going:
            return
        if len(going) < len(rows):
            cache.select(torch.tensor(going, device=target.runtime.device))
        rows = [rows[index] for index in going]
        spans = [slice(0, 1)] * len(going)
        tokens = torch.tensor([row.reply[-1:] for row in rows], device=target.runtime.device)
        features = target.forward(cache, tokens, [cache.length] * len(rows), taps=taps)


def stored_form(features: Features) -> Tensor:
    """Return the taps and the final state side by side, in bf16 on the host."""
    return torch.cat(features, -1).to(torch.bfloat16).cpu()
