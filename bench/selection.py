"""Repeats the selection of a depth, and holds each choice against the speeds from one long measurement."""

import argparse
from collections import Counter

from bench.common import run_benchmark, show
from conf.schema import Config
from distill.drafters import load_draft
from eval.inputs import Inputs
from eval.prompts import read_test_data
from eval.select import Candidate, Lineup, compare
from eval.stats import speedup


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    prompts = read_test_data(inputs).splits.test
    bench = inputs.bench
    size = config.select.timed_limit
    draft = load_draft(config.draft, bench.target)
    lineup = Lineup({"draft": draft}, config.eval.depths)
    chosen = Counter[Candidate]()
    for first in range(0, options.selections * size, size):
        own = [prompts[index % len(prompts)] for index in range(first, first + size)]
        timed = compare(bench, lineup, own, label="Selecting")
        chosen[timed.rank_by_round_costs(bench, draft).winner] += 1
    whole = compare(bench, lineup, prompts, label="Timing")
    speeds = {shape: speedup(whole.baseline, runs) for shape, runs in whole.runs.items()}
    best = max(each.value for each in speeds.values())
    rows = [[shape.depth, each, f"{each.value / best - 1:+.1%}", chosen[shape]] for shape, each in speeds.items()]
    title = f"{options.selections} selections on {size} prompts each, and the wall time of {len(prompts)} prompts"
    show(title, ["Depth", "Speedup", "Against the best", "Chosen"], rows)


if __name__ == "__main__":
    run_benchmark(measure, selections=8)
