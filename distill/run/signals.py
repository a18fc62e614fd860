"""Handles SIGTERM, SIGUSR1 and SIGUSR2, which schedulers send before they take a node away."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

_STOPS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)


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


@contextmanager
def unwinding_first(seconds: float) -> Iterator[None]:
    """Make stop signals end the block, which lets it save, before they reach a launcher's own handlers.

    A block that has not ended `seconds` after a signal is no longer waited for, since the node will soon be gone.
    """
    launchers = {int(number): signal.getsignal(number) for number in _STOPS}
    deadlines: dict[int, threading.Timer] = {}

    def pass_on(number: int) -> None:
        if callable(handler := launchers[number]):
            handler(number, None)

    def pass_on_from_thread(number: int) -> None:
        try:
            with suppress(Exception):  # The main thread meets it again, if the block ends after all.
                pass_on(number)
        except SystemExit as end:
            os._exit(end.code if isinstance(end.code, int) else 1)

    def note(number: int) -> None:
        if number in launchers and number not in deadlines:
            deadlines[number] = threading.Timer(seconds, pass_on_from_thread, [number])
            deadlines[number].start()

    try:
        with _watching_signals(note):
            exit_on_signals()
            yield
    finally:
        for deadline in deadlines.values():
            deadline.cancel()
        for number, handler in launchers.items():
            signal.signal(number, handler)
        for number in deadlines:
            pass_on(number)
        if deadlines:  # Whatever else ended the block, such as the loss of a rank that stopped first, came of this.
            stop(max(deadlines))


@contextmanager
def _watching_signals(note: Callable[[int], None]) -> Iterator[None]:
    """Tell `note` of each signal in a thread. Unlike a handler, that runs while the main thread waits for a rank."""
    reader, writer = os.pipe()
    os.set_blocking(writer, False)

    def watch() -> None:
        while number := os.read(reader, 1)[0]:
            note(number)

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    before = signal.set_wakeup_fd(writer)
    try:
        yield
    finally:
        signal.set_wakeup_fd(before)
        os.write(writer, b"\0")
        watcher.join()
        os.close(reader)
        os.close(writer)
