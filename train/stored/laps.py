"""Keeps the seconds that each stage of a run took, summed over the jobs that finished it."""

import time
from contextlib import suppress

from distill import UserError
from distill.run import RunFolder, ranks

_FILE = "seconds.json"


class Laps:
    """Gives each stage the time since the last one ended."""

    def __init__(self, run: RunFolder) -> None:
        self._run = run
        self._ended = time.monotonic()

    def end(self, stage: str, written: int = 0) -> None:
        """Record a stage, and the replies that it has `written`."""
        began = self._ended
        self._ended = time.monotonic()
        if ranks.is_main():
            seconds, before = read_laps(self._run)
            seconds[stage] = seconds.get(stage, 0.0) + self._ended - began
            self._run.write(_FILE, {"seconds": seconds, "replies_written": before + written})


def read_laps(run: RunFolder) -> tuple[dict[str, float], int]:
    """Return the seconds by stage, and how many replies were written in them. A damaged file has none."""
    with suppress(UserError, KeyError):
        stored = run.read(_FILE)
        return stored["seconds"], stored["replies_written"]
    return {}, 0
