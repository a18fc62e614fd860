"""Generates the target's replies to training prompts."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

import torch
from torch import Tensor

from distill import Document, Prompt, digest, shared_length
from distill.runtime import KVCache
from distill.sampling import Sampling, argmax, draw
from distill.targets.target import Features, Target

_PREFILL_TOKENS = 4096


@dataclass
class _Row:
    prompt: Prompt
    random: random.Random  # Seeded by the prompt, so that a reply does not depend on its neighbours.
    reply: list[int] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)

    @property
    def cached(self) -> int:
        return len(self.prompt) + len(self.reply) - 1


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

    @property
    def setting(self) -> dict[str, Any]:
        """Return everything that a reply depends on, besides its prompt's ids."""
        return {
            "weights": self.target.source.fingerprint,
            "dtype": str(self.target.runtime.dtype),
            "stop_tokens": sorted(self.target.stop_tokens | self.stops),
            "max_new_tokens": self.max_new_tokens,
            "sampling": None if self.sampling.greedy else asdict(self.sampling) | {"seed": self.seed},
        } | ({"products": "bf16"} if self.target.bf16_products else {})

    def write(
        self, prompts: Sequence[Prompt], after_step: Callable[[], None] = lambda: None
    ) -> Iterator[tuple[Document, Tensor | None]]:
        """Yield each document as its reply ends, with any features in stored form [tokens, (taps + 1) * hidden]."""
        if not prompts:
            return
        waiting = deque(sorted(prompts, key=len, reverse=True))  # Prompts of like length prefill with little padding.
        capacity = len(waiting[0]) + self.max_new_tokens
        cache = KVCache(self.target.runtime, min(len(prompts), self.rows_for(capacity)), capacity)
        shared, shared_features = self._prefill_shared(cache, prompts)
        rows: list[_Row] = []
        repeats = Counter[Prompt]()
        while waiting or rows:
            free = cache.rows - len(rows)
            if waiting and free >= max(1, cache.rows // 16):
                count = min(free, len(waiting), max(1, _PREFILL_TOKENS // len(waiting[0])))
                group = [waiting.popleft() for _ in range(count)]
                new = [_Row(p, self._stream(p, repeats), features=[*shared_features]) for p in group]
                self._advance(cache, new, [row.prompt[shared:] for row in new], [shared] * count, len(rows))
                rows += new
            else:
                tokens, start = [row.reply[-1:] for row in rows], [row.cached for row in rows]
                # Idle rows round the batch up to a size that has a CUDA graph already.
                idle = min(free, -len(rows) % max(8, cache.rows // 4)) if self.target.runtime.cuda_graphs else 0
                self._advance(cache, rows, tokens + [[0]] * idle, start + [shared] * idle, 0)
            yield from self._retire(cache, rows)
            after_step()

    def rows_for(self, capacity: int) -> int:
        """Return `batch_size` if it is set, or else as many rows as keep the device busy and fit in memory."""
        busy = 256 if self.target.runtime.device.type == "cuda" else 128 if self.target.bf16_products else 36
        return self.batch_size or min(busy, self.target.rows_that_fit(capacity))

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
        device, width = self.target.runtime.device, max(map(len, tokens))
        # What padding writes to the cache lies past the row's end, and is overwritten before anything reads it.
        padded = torch.tensor([[*row, *[0] * (width - len(row))] for row in tokens], device=device)
        features = self.target.forward(cache, padded, start, self.taps or (), first_row)
        lengths = [len(row) for row in tokens[: len(rows)]]
        logits = self.target.logits(features.final[range(len(rows)), [length - 1 for length in lengths]])
        if self.sampling.greedy:
            chosen = argmax(logits)
        else:
            uniforms = torch.tensor([row.random.random() for row in rows], dtype=torch.float64, device=device)
            chosen = draw(self.sampling.probabilities(logits), uniforms)
        for row, token in zip(rows, chosen.tolist(), strict=True):
            row.reply.append(token)
        if self.taps is not None:
            for row, stored, length in zip(rows, stored_form(features), lengths, strict=False):
                row.features.append(stored[:length])

    def _retire(self, cache: KVCache, rows: list[_Row]) -> Iterator[tuple[Document, Tensor | None]]:
        """Yield and remove finished rows. The last row fills each gap, so the batch stays one slice of the cache."""
        stops = self.target.stop_tokens | self.stops
        for index in reversed(range(len(rows))):
            row = rows[index]
            if row.reply[-1] in stops or len(row.reply) == self.max_new_tokens:
                last = rows.pop()
                if last is not row:
                    rows[index] = last
                    cache.copy_row(len(rows), index, last.cached)
                yield Document(row.prompt, tuple(row.reply)), None if self.taps is None else torch.cat(row.features)


def stored_form(features: Features) -> Tensor:
    """Return the taps and the final state side by side, in bf16 on the host."""
    return torch.cat(features, -1).to(torch.bfloat16).cpu()
