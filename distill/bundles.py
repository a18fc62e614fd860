"""Joins documents that share a prefix into one, so that a training step computes the prefix's keys and values once.

A bundle has the form of a dialogue. Its first member is the trunk, and each other one branches off where it differs.
"""

import bisect
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from distill.documents import Document, Rows, shared_length
from distill.marks import Grammar


class _Segment(NamedTuple):
    """Holds one of a bundle's segments. The last of its `rows` are the member's own, and any before are repeated."""

    member: int
    fork: int
    rows: list[range]  # Places in the member's tokens.


@dataclass(frozen=True)
class Bundle(Document):
    """Holds documents without images. It exists only within a step, and is never stored."""

    members: tuple[Document, ...] = ()

    @classmethod
    def join(cls, members: Sequence[Document]) -> Self:
        return cls(members[0].prompt, members[0].reply, tuple(members))

    @cached_property
    def _layout(self) -> list[_Segment]:
        layout = []
        for number, member in enumerate(self.members):
            # A draft pairs each row with the token after it, and an anchor with the row before it.
            shared = min(shared_length(member.prompt, self.prompt), member.spans[0].start) if number else 0
            cut = max(0, shared - 1)
            (_, place), *branches = member.segments
            layout.append(_Segment(number, cut, [range(cut, place)]))
            for fork, length in branches:
                own = range(place, place + length)
                is_off_trunk = not number or fork <= cut  # A branch cannot fork from another, so it repeats that one.
                layout.append(
                    _Segment(number, fork, [own]) if is_off_trunk else _Segment(number, cut, [range(cut, fork), own])
                )
                place += length
        return layout

    @cached_property
    def _shifts(self) -> list[tuple[list[int], list[int]]]:
        """Return for each member where its segments begin, and how far each has moved in the bundle."""
        shifts: list[tuple[list[int], list[int]]] = [([], []) for _ in self.members]
        ends = itertools.accumulate(length for _, length in self.segments)
        for segment, end in zip(self._layout, ends, strict=True):
            starts, moves = shifts[segment.member]
            starts.append(segment.rows[-1].start)
            moves.append(end - segment.rows[-1].stop)
        return shifts

    def place(self, member: int, anchor: int) -> int:
        """Return the place in the bundle of a member's anchor."""
        starts, moves = self._shifts[member]
        return anchor + moves[bisect.bisect_right(starts, anchor) - 1]

    def _gather(self, read: Callable[[Document], Sequence[int]]) -> tuple[int, ...]:
        whole = list(map(read, self.members))
        parts = (whole[each.member][rows.start : rows.stop] for each in self._layout for rows in each.rows)
        return tuple(itertools.chain(*parts))

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._gather(lambda member: member.tokens)

    @property
    def labels(self) -> Sequence[int]:
        return self._gather(lambda member: member.labels)

    @property
    def segments(self) -> list[tuple[int, int]]:
        return [(each.fork, sum(map(len, each.rows))) for each in self._layout]

    @property
    def spans(self) -> list[range]:
        own = ((self.place(n, span.start), len(span)) for n, member in enumerate(self.members) for span in member.spans)
        return [range(start, start + length) for start, length in own]

    @property
    def anchors(self) -> Sequence[int]:
        return list(itertools.chain(*self.spans))

    @property
    def grammars(self) -> list[Grammar | None]:
        return [grammar for member in self.members for grammar in member.grammars]

    @property
    def sources(self) -> list[Rows]:
        return [Rows(self.members[each.member], rows) for each in self._layout for rows in each.rows]

    def turns(self) -> Iterator[Document]:
        for member in self.members:
            yield from member.turns()
