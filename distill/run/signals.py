"""Handles SIGTERM and SIGUSR1, which schedulers send before they take a node away."""

import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_STOPS = (signal.SIGTERM, signal.SIGUSR1)


class CollectiveExit(SystemExit):
    """Marks an exit that all ranks take at the same point, so they can still wait for each other."""


def exit_on_signals() -> None:
    """Make the stop signals raise `SystemExit`, since unwinding lets the caches write what they hold."""
    for number in _STOPS:
        signal.signal(number, lambda number, _: stop(number))


def stop(number: int) -> None:
    sys.exit(128 + number)


@contextmanager
def deferred_signals() -> Iterator[Callable[[], int]]:
    """Defer stop signals to the end of the block. Yield a function that returns the latest one received, or 0."""
    received = [0]
    stops = _STOPS if threading.current_thread() is threading.main_thread() else ()
    before = [signal.signal(number, lambda number, _: received.append(number)) for number in stops]
    try:
        yield lambda: received[-1]
    finally:
        for number, handler in zip(stops, before, strict=True):
            signal.signal(number, handler)
    if received[-1]:
        stop(received[-1])
