"""Runs a part within its time. Each row is a process of its own, so one that fails or overruns costs only itself."""

import multiprocessing
import time
from collections.abc import Callable, Iterator
from typing import Any

from bench import standin
from bench.common import show
from bench.proof.base import Cells, Part, Row, Setup


def _send(pipe: Any, measure: Callable[[], Cells]) -> None:
    pipe.send(measure())


def within(seconds: float, measure: Callable[[], Cells]) -> Cells:
    """Return the cells of a row from a new process, or one cell that says why there are none."""
    context = multiprocessing.get_context("forkserver")
    first = ["bench.standin.installed"] if standin.is_installed() else []
    context.set_forkserver_preload([*first, "bench.proof.base", "train.distill", "eval.report.plots", "torch._dynamo"])
    ours, theirs = context.Pipe(duplex=False)
    process = context.Process(target=_send, args=(theirs, measure))
    process.start()
    theirs.close()
    try:
        if not ours.poll(max(0, seconds)):
            return ["failed: out of time"]
        cells: Cells = ours.recv()
        process.join(3)
        return cells
    except EOFError:
        return ["failed: see its error above"]
    finally:
        process.kill()
        process.join()


def winners(results: list[tuple[Row, Cells]]) -> Iterator[str]:
    """Name the fastest way in each group that has several, and say how it compares with the group's first."""
    for group in dict.fromkeys(row.group for row, _ in results):
        own = {row.way: cells[0] for row, cells in results if row.group == group}
        speeds = {way: speed for way, speed in own.items() if isinstance(speed, int | float)}
        default = next(iter(own))
        if len(own) > 1 and speeds:
            best = max(speeds, key=speeds.__getitem__)
            if best == default:
                yield f"Fastest for {group}: {best}, which is the default."
            elif default in speeds:
                yield f"Fastest for {group}: {best}, at {speeds[best] / speeds[default]:.2f} times the default."
            else:
                yield f"Fastest for {group}: {best}. The default failed."


def run_part(part: Part, setup: Setup, seconds: float) -> bool:
    """Show a part's table and its winners, and return whether no row failed."""
    deadline = time.monotonic() + seconds
    rows = part.rows(setup)
    results = []
    for index, row in enumerate(rows):  # A row may take twice its even share of the time that is left.
        left = deadline - time.monotonic()
        cells = within(min(left, 2 * left / (len(rows) - index)), row.measure)
        print(row.group, row.way, cells, flush=True)
        results.append((row, cells))
    show(part.title, ["What", "How", *part.columns], [[row.group, row.way, *cells] for row, cells in results])
    for line in winners(results) if part.compares else ():
        print(line)
    return not any(str(cells[0]).startswith("failed") for _, cells in results)
