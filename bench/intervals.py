"""Simulates tests on clustered logs, and counts how often the speedup's 95% interval holds the whole log's speedup.

The logs and their timings are made up. The sampling, the weights and the interval are the product's own.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from bench.common import show
from distill.data import HeldOutRow, held_out_count, sample_held_out
from eval.decode import Decoded
from eval.stats import Estimate, speedup

_SPREAD = 0.1  # Of the log speedup, between conversations and again within one.


class Traffic(NamedTuple):
    conversations: int
    rows: Callable[[np.random.Generator, int], np.ndarray]  # Of each conversation.
    repeats: Callable[[np.random.Generator, int], np.ndarray] = lambda _, count: np.ones(count)
    main_share: float = 1.0  # Of the main category. Nine rare ones share the rest, and are 30% slower.
    size_effect: float = 0.0  # How much the log speedup falls with the log of a conversation's rows.


LOGS = {
    "400 conversations of 20 rows": Traffic(400, lambda _, count: np.full(count, 20)),
    "40 conversations of 20 rows": Traffic(40, lambda _, count: np.full(count, 20)),
    "400 of 1 to 30 rows or more": Traffic(400, lambda rng, count: rng.geometric(1 / 8, count)),
    "2,000 of very unequal sizes; long ones slower": Traffic(
        2000, lambda rng, count: np.ceil(rng.lognormal(1, 1, count)), size_effect=0.05
    ),
    "2,000, in one main and nine rare categories": Traffic(
        2000, lambda rng, count: rng.geometric(1 / 4, count), main_share=0.9
    ),
    "2,000 single questions, some asked very often": Traffic(
        2000, lambda _, count: np.ones(count), repeats=lambda rng, count: np.minimum(rng.zipf(2, count), 500)
    ),
}


def trial(traffic: Traffic, rng: np.random.Generator, limit: int = 48) -> tuple[Estimate, float]:
    """Make up a log, and return the estimate from its test and the true speedup of all its requests."""
    count = traffic.conversations
    sizes = traffic.rows(rng, count).astype(int)
    categories = np.where(rng.random(count) < traffic.main_share, 0, rng.integers(1, 10, count))
    levels = rng.normal(0.5, _SPREAD, count) - traffic.size_effect * np.log(sizes) - np.where(categories > 0, 0.36, 0)
    groups = np.repeat(np.arange(count), sizes)
    requests = traffic.repeats(rng, len(groups))
    tokens = rng.integers(40, 129, len(groups))
    seconds = tokens / np.exp(levels[groups] + rng.normal(0, _SPREAD, len(groups)))
    totals = np.bincount(categories[groups], requests).tolist()
    rows = [
        HeldOutRow(row, groups[row], (0, str(categories[groups[row]])), traffic=requests[row], luck=1 - rng.random())
        for row in np.flatnonzero(groups < held_out_count(count)).tolist()
    ]
    weights = sample_held_out(rows, {(0, str(category)): total for category, total in enumerate(totals)}, limit)

    def runs(times: np.ndarray) -> list[Decoded]:
        return [
            Decoded([], [0] * tokens[row], seconds=times[row], conversation=groups[row], weight=weight)
            for row, weight in weights.items()
        ]

    return speedup(runs(tokens), runs(seconds)), float(requests @ tokens / (requests @ seconds))


def coverage(traffic: Traffic, trials: int) -> tuple[float, float, float]:
    """Return the share of intervals that hold the truth, the mean relative error, and the median relative margin."""
    rng = np.random.default_rng(0)
    outcomes = [trial(traffic, rng) for _ in range(trials)]
    values, lows, highs, truths = np.array([(each.value, each.low, each.high, true) for each, true in outcomes]).T
    covered = (lows < truths) & (truths < highs)
    return float(covered.mean()), float((values / truths).mean() - 1), float(np.median(highs / values) - 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    rows = [[name, *(f"{share:.1%}" for share in coverage(traffic, trials))] for name, traffic in LOGS.items()]
    show(f"{trials} simulated tests of 48 prompts each", ["Log", "Covered", "Bias", "Margin"], rows)


if __name__ == "__main__":
    main()
