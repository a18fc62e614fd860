"""Defines training documents, and batches that pack them into one row of tokens."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from distill.files import digest

# Token ids. In a prompt with images, a negative mark replaces the first image token. It holds that token's id and a key
# to the images, so every cache and comparison that goes by ids tells such prompts apart.
Prompt = tuple[int, ...]
_ID_BITS = 32


def marked(token: int, key: int) -> int:
    return ~(key << _ID_BITS | token)


def image_key(ids: Sequence[int]) -> int | None:
    """Return the key to the images of a prompt, or None if it has none."""
    return ~mark >> _ID_BITS if (mark := min(ids, default=0)) < 0 else None


def unmarked(ids: Sequence[int]) -> list[int]:
    """Return the ids that a model or a tokenizer reads."""
    return list(ids) if image_key(ids) is None else [token if token >= 0 else ~token % (1 << _ID_BITS) for token in ids]


def shared_length(*sequences: Sequence[object]) -> int:
    """Count the leading items that all the sequences have in common."""
    return sum(1 for _ in itertools.takewhile(lambda column: len(set(column)) == 1, zip(*sequences, strict=False)))


@dataclass(frozen=True)
class Document:
    """Holds one prompt and its reply, as token ids."""

    prompt: tuple[int, ...]
    reply: tuple[int, ...]

    @property
    def tokens(self) -> tuple[int, ...]:
        """Return the tokens that the target read: the prompt, and all of the reply but its last token."""
        return tuple(unmarked(self.prompt)) + self.reply[:-1]

    @property
    def marked_tokens(self) -> tuple[int, ...]:
        """Return `tokens` with the prompt's mark, by which the target finds its images."""
        return self.prompt + self.reply[:-1]

    @property
    def anchors(self) -> range:
        """Return the positions that a round can start from: each reply token that has a successor."""
        return range(len(self.prompt), len(self.prompt) + len(self.reply) - 1)

    @property
    def key(self) -> str:
        return digest([self.prompt, self.reply])


@dataclass(frozen=True)
class Batch:
    """Holds documents packed end to end in one row, with the anchors to train from."""

    tokens: Tensor  # [length]
    labels: Tensor  # [length]: the token that follows
    positions: Tensor  # [length], from 0 in each document
    anchors: Tensor  # [anchors]: ascending indices into the row
    remaining: Tensor  # [anchors]: how many tokens the document holds after each anchor
    lengths: list[int]  # Tokens per document.
    anchor_positions: list[Sequence[int]]  # Per document, on the host, so that slicing never waits for the device.

    @classmethod
    def pack(
        cls, documents: Sequence[Document], device: torch.device, anchors: Sequence[Sequence[int]] | None = None
    ) -> "Batch":
        """Pack documents into one row. `anchors` picks ascending positions in each; the default is all anchors."""
        chosen = list(anchors or [document.anchors for document in documents])
        lengths = [len(document.tokens) for document in documents]
        offsets = itertools.accumulate(lengths, initial=0)
        columns = (
            [token for document in documents for token in document.tokens],
            [token for document in documents for token in unmarked(document.prompt + document.reply)[1:]],
            [position for length in lengths for position in range(length)],
            [offset + a for offset, picked in zip(offsets, chosen, strict=False) for a in picked],
            [length - a for length, picked in zip(lengths, chosen, strict=True) for a in picked],
        )
        tokens, labels, positions, indices, left = (torch.tensor(c, dtype=torch.long, device=device) for c in columns)
        return cls(tokens, labels, positions, indices, left, lengths, chosen)

    def pinned(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **changed)

    def chain(self, depth: int) -> tuple[Tensor, Tensor]:
        """Return indices anchor + d [anchors, depth], with d from 0, clamped to the document, and which are in it."""
        steps = torch.arange(depth, device=self.anchors.device)
        remaining = self.remaining[:, None]
        return self.anchors[:, None] + torch.minimum(steps, remaining - 1), steps < remaining

    def chunks(self, size: int, depth: int) -> list[tuple[slice, int]]:
        """Slice the anchors by `size`, across documents, and count the distinct positions in the chains of each."""
        spans, row = [], 0
        for length, positions in zip(self.lengths, self.anchor_positions, strict=True):
            spans += [(row + position, row + min(position + depth, length)) for position in positions]
            row += length
        chunks = []
        for first in range(0, len(spans), size):
            count = reached = 0
            for start, end in spans[first : first + size]:
                count, reached = count + end - max(start, reached), end
            chunks.append((slice(first, first + size), count))
        return chunks

    def runs(self, size: int) -> Iterator[tuple[slice, slice]]:
        """Yield slices (context, anchors) for up to `size` anchors of a document. The context ends before the last."""
        row = anchor = 0
        for length, positions in zip(self.lengths, self.anchor_positions, strict=True):
            for first in range(0, len(positions), size):
                run = positions[first : first + size]
                yield slice(row, row + run[-1]), slice(anchor, anchor + len(run))
                anchor += len(run)
            row += length
