"""Defines batches, which pack training documents into one row of tokens."""

import bisect
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from distill.documents import Document


@dataclass(frozen=True)
class Batch:
    """Holds documents packed end to end in one row, with the anchors to train from."""

    tokens: Tensor  # [length]
    labels: Tensor  # [length]: the token that follows
    positions: Tensor  # [length], from 0 in each document
    anchors: Tensor  # [anchors]: ascending indices into the row
    remaining: Tensor  # [anchors]: how many tokens the reply holds after each anchor
    lengths: list[int]  # Tokens per document.
    anchor_positions: list[Sequence[int]]  # Per document, on the host, so that slicing never waits for the device.
    # The rest is set only if the batch holds a dialogue.
    segments: list[list[tuple[int, int]]] | None = None  # Per document, as in `Document.segments`.
    anchor_ends: list[list[int]] | None = None  # Per document: the place at which each anchor's reply ends.
    trunks: Tensor | None = None  # [anchors]: the index at which each anchor's document begins
    forks: Tensor | None = None  # [anchors]: the position at which each anchor's segment begins
    # These are set only if a reply has a grammar.
    mask_bits: Tensor | None = None  # [masks, bytes]: a bit for each token that a mask allows
    mask_rows: Tensor | None = None  # [length]: the mask under which each label was chosen

    @classmethod
    def pack(
        cls, documents: Sequence[Document], device: torch.device, anchors: Sequence[Sequence[int]] | None = None
    ) -> "Batch":
        """Pack documents into one row. `anchors` picks ascending positions in each; the default is all anchors."""
        chosen = list(anchors or [document.anchors for document in documents])
        lengths = [document.length for document in documents]
        segments = [document.segments for document in documents]
        ends = [_reply_ends(document.spans, picked) for document, picked in zip(documents, chosen, strict=True)]
        offsets = list(itertools.accumulate(lengths, initial=0))

        def tensor(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.long, device=device)

        batch = cls(
            tokens=tensor(token for document in documents for token in document.tokens),
            labels=tensor(token for document in documents for token in document.labels),
            positions=tensor(place for own in segments for fork, rows in own for place in range(fork, fork + rows)),
            anchors=tensor(offset + a for offset, picked in zip(offsets, chosen, strict=False) for a in picked),
            remaining=tensor(
                end - a for own, picked in zip(ends, chosen, strict=True) for end, a in zip(own, picked, strict=True)
            ),
            lengths=lengths,
            anchor_positions=chosen,
        )
        if all(len(document.spans) == 1 for document in documents):
            return batch
        trunks = tensor(offset for offset, picked in zip(offsets, chosen, strict=False) for _ in picked)
        forks = tensor(
            fork for own, picked in zip(segments, chosen, strict=True) for _, fork in _segment_starts(own, picked)
        )
        return replace(batch, segments=segments, anchor_ends=ends, trunks=trunks, forks=forks)

    def pinned(self) -> "Batch":
        return self._map(Tensor.pin_memory)

    def to(self, device: torch.device) -> "Batch":
        return self._map(lambda tensor: tensor.to(device, non_blocking=True))

    def _map(self, change: Callable[[Tensor], Tensor]) -> "Batch":
        changed: dict[str, Any] = {name: change(x) for name, x in vars(self).items() if isinstance(x, Tensor)}
        return replace(self, **changed)

    def masks_at(self, places: Tensor) -> Tensor | None:
        """Return the masks [places, bytes] under which some labels were chosen, or None if no reply has a grammar."""
        return None if self.mask_bits is None or self.mask_rows is None else self.mask_bits[self.mask_rows[places]]

    def chain(self, depth: int) -> tuple[Tensor, Tensor]:
        """Return indices anchor + d [anchors, depth], with d from 0, clamped to the reply, and which are in it."""
        steps = torch.arange(depth, device=self.anchors.device)
        remaining = self.remaining[:, None]
        return self.anchors[:, None] + torch.minimum(steps, remaining - 1), steps < remaining

    def chunks(self, size: int, depth: int) -> tuple[list[tuple[slice, slice]], int]:
        """Slice the anchors by `size`, across documents, and count the distinct positions in all their chains.

        Each slice of anchors comes with the slice of those positions, in ascending order, that its own chains reach.
        """
        spans = []  # Per anchor: where its chain begins and ends among the distinct positions.
        row = count = reached = 0
        for index, (length, positions) in enumerate(zip(self.lengths, self.anchor_positions, strict=True)):
            ends = self.anchor_ends[index] if self.anchor_ends else [length] * len(positions)
            for anchor, reply_end in zip(positions, ends, strict=True):
                start = row + anchor
                end = row + min(anchor + depth, reply_end)
                count += end - max(start, reached)
                reached = end
                spans.append((count - (end - start), count))
            row += length
        parts = [slice(first, min(first + size, len(spans))) for first in range(0, len(spans), size)]
        return [(part, slice(spans[part.start][0], spans[part.stop - 1][1])) for part in parts], count

    def contexts(self, size: int, window: int | None = None) -> Iterator[tuple[int, list[slice], slice]]:
        """Yield for up to `size` anchors of a document: its index, the slices of it that they see, and the anchors."""
        anchor = 0
        for index, positions in enumerate(self.anchor_positions):
            for first in range(0, len(positions), size):
                run = positions[first : first + size]
                places = _segment_starts(self.segments[index], run) if self.segments else [(0, 0)] * len(run)
                reach = [(fork if row else a, a - row + fork) for a, (row, fork) in zip(run, places, strict=True)]
                start = 0 if window is None else max(0, min(position for _, position in reach) - window)
                seen = [slice(start, max(start, max(end for end, _ in reach)))]
                if places[-1][0]:  # The run reaches into a branch.
                    seen.append(slice(min(row for row, _ in places if row), run[-1]))
                yield index, seen, slice(anchor, anchor + len(run))
                anchor += len(run)


def _reply_ends(spans: Sequence[range], anchors: Sequence[int]) -> list[int]:
    """Return for each anchor the place at which its reply ends."""
    stops = [span.stop for span in spans]
    return [stops[bisect.bisect_right(stops, anchor, hi=len(stops) - 1)] for anchor in anchors]


def _segment_starts(segments: Sequence[tuple[int, int]], anchors: Sequence[int]) -> list[tuple[int, int]]:
    """Return for each anchor where its segment begins: the place in the document, and the position."""
    rows = list(itertools.accumulate((length for _, length in segments), initial=0))
    return [(rows[index], segments[index][0]) for index in (bisect.bisect_right(rows, a) - 1 for a in anchors)]
