"""Shares the work on a stream of rows among processes, each of which ends up with all results in their order."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

from distill import UserError
from distill.data.values import batches

T = TypeVar("T")

_RUN = 32  # Rows in a row go to one member, since neighbours in a log repeat each other's history.
_MESSAGE_ROWS = 512
_MESSAGE_BYTES = 1 << 22


@dataclass(frozen=True)
class Team:
    """Stands for one of `count` members. `gather` collects a value from each, on all."""

    member: int = 0
    count: int = 1
    gather: Callable[[Any], list[Any]] = lambda value: [value]

    def share(self, rows: Iterable[T]) -> Iterator[T]:
        """Yield the rows that this member works on."""
        return (row for row, owner in zip(rows, self._owners(), strict=False) if owner == self.member)

    def merge(self, own: Iterator[T], size: Callable[[T], int]) -> Iterator[T]:
        """Yield a result for each row, given those for this member's share. A `UserError` of any stops all alike.

        The results travel in short messages, by their `size` in bytes, and a member holds two at most of any other.
        """
        if self.count == 1:
            yield from own
            return
        messages = batches(_until_error(own), _MESSAGE_ROWS, _MESSAGE_BYTES, size=lambda x: _size_of(x, size))
        queues = [deque[Any]() for _ in range(self.count)]
        sent = 1
        for owner in self._owners():
            if not queues[owner]:
                message = next(messages, []) if len(queues[self.member]) < sent else []
                sent = len(message) or sent
                for queue, results in zip(queues, self.gather(message), strict=True):
                    queue.extend(results)
            if not queues[owner]:
                return
            result = queues[owner].popleft()
            if isinstance(result, UserError):
                raise result
            yield result

    def _owners(self) -> Iterator[int]:
        return (index // _RUN % self.count for index in itertools.count())


def _until_error(results: Iterator[T]) -> Iterator[T | UserError]:
    try:
        yield from results
    except UserError as error:
        yield error


def _size_of(result: T | UserError, size: Callable[[T], int]) -> int:
    return 0 if isinstance(result, UserError) else size(result)
