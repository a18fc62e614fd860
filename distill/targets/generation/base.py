"""Holds what both ways of writing replies share: the settings, a reply in progress, and the choice of a token."""

import random
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from distill import Document, Prompt, digest
from distill.sampling import Sampling, argmax
from distill.targets.generation.choice import sample_rows
from distill.targets.grammars import Guide, apply_masks
from distill.targets.target import Features, Target

ADMISSIONS = 16  # New prompts wait until they are one in so many of the rows, since a pass has a price of its own.

Reply = tuple[Document, Tensor | None]  # With any features in stored form [tokens, (taps + 1) * hidden].


@dataclass
class ReplyRow:
    """Holds a reply that is being written."""

    prompt: Prompt
    random: random.Random  # Seeded by the prompt, so that a reply does not depend on its neighbours.
    reply: list[int] = field(default_factory=list)
    features: list[Tensor] = field(default_factory=list)
    trunk: Prompt | None = None  # The longest of the prompts that begin like this one, such as its dialogue's last.
    is_turn: bool = False  # A turn of a dialogue keeps no features.
    guide: Guide | None = None  # Set with the first token, if the prompt has constraints.
    is_stopped: bool = False  # Whether those constraints have ended it.

    @property
    def size(self) -> int:
        """Return the tokens that the cache needs room for at this row's next step."""
        return len(self.prompt) + len(self.reply)


@dataclass
class BaseWriter:
    """Holds the settings of replies, and extends them by the target's passes."""

    target: Target
    sampling: Sampling
    max_new_tokens: int
    _: KW_ONLY
    seed: int = 0
    batch_size: int | None = None
    taps: tuple[int, ...] | None = None  # None keeps no features.
    stops: frozenset[int] = frozenset()  # Stop tokens besides the target's own.
    page: int | None = None  # Tokens in a page of the cache, or 0 for whole rows. None leaves it to the device.
    trunks: Mapping[Prompt, Prompt] = field(default_factory=dict)  # For turns of a dialogue: its longest prompt.
    follow: Callable[[Document], Prompt | None] | None = None  # Gives such a turn's next, which is written too.
    longest: int = 0  # The most tokens that a prompt from `follow` is expected to have.

    def batch_rows(self, capacity: int) -> int:
        """Return `batch_size` if it is set, or else as many rows as keep the device busy and fit in memory."""
        on_cpu = 128 if self.target.products == "bf16" else 36
        busy = on_cpu if self.target.runtime.device.type == "cpu" else 256
        return self.batch_size or min(busy, self.target.rows_that_fit(capacity))

    def extend(self, rows: list[ReplyRow], features: Features, spans: list[slice]) -> None:
        """Append a token to each reply, from the features of a pass. `spans` tell each row's tokens from padding."""
        device = self.target.runtime.device
        logits = self.target.logits(features.final[range(len(rows)), [span.stop - 1 for span in spans]])
        for row in rows:
            if not row.reply:
                row.guide = self.target.guide(row.prompt)
        logits = apply_masks(logits, [row.guide.mask() if row.guide else None for row in rows])
        if self.sampling.greedy:
            chosen = argmax(logits).tolist()
        else:
            uniforms = torch.tensor([row.random.random() for row in rows], dtype=torch.float64, device=device)
            chosen = sample_rows(self.sampling, logits, uniforms)
        for row, token in zip(rows, chosen, strict=True):
            row.reply.append(token)
            if row.guide:
                row.guide.accept([token])
                row.is_stopped = row.guide.has_ended
        self.keep_features(rows, features, spans)

    def keep_features(self, rows: list[ReplyRow], features: Features, spans: list[slice]) -> None:
        """Add each row's span of a pass to the features that it keeps."""
        if self.taps is not None:
            for row, stored, span in zip(rows, stored_form(features), spans, strict=False):
                if not row.is_turn:
                    row.features.append(stored[span])

    def has_ended(self, row: ReplyRow) -> bool:
        last = row.reply[-1]
        is_full = len(row.reply) == self.max_new_tokens or row.size >= self._context
        return is_full or row.is_stopped or last in self.target.stop_tokens or last in self.stops

    @cached_property
    def _context(self) -> int:
        return self.target.pretrained.context_length

    def result(self, row: ReplyRow) -> Reply:
        row.guide = None  # A matcher is large, and the finished rows are kept until all have ended.
        features = None if self.taps is None or row.is_turn else torch.cat(row.features)
        return Document(row.prompt, tuple(row.reply)), features


def random_stream(seed: int, prompt: Prompt, repeat: int = 1) -> random.Random:
    """Return the random stream for a prompt's reply. A prompt that comes again gets another stream."""
    return random.Random(digest([seed, prompt] if repeat == 1 else [seed, prompt, repeat]))


def stored_form(features: Features) -> Tensor:
    """Return the taps and the final state side by side, in bf16 on the host."""
    return torch.cat(features, -1).to(torch.bfloat16).cpu()
