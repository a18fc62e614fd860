"""Times the baseline against itself, again and again. About 95% of the intervals should include 1."""

import argparse
import statistics

from bench.common import run_benchmark, show
from conf.schema import Config
from eval.inputs import Inputs
from eval.prompts import read_test_data
from eval.stats import speedup


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    pretrained = inputs.pretrained
    prompts = read_test_data(inputs).splits.test
    bench = inputs.bench
    chosen = [prompts[index % len(prompts)].prompt for index in range(options.pairs)]
    first, second = bench.time({"first": bench.decoder(), "second": bench.decoder()}, chosen, "Timing").values()
    rows = []
    for size in map(int, options.sizes.split()):
        estimates = [speedup(first[i : i + size], second[i : i + size]) for i in range(0, len(first) - size + 1, size)]
        covering = sum(not (estimate.above_one or estimate.below_one) for estimate in estimates)
        rows.append([size, len(estimates), covering, statistics.median(e.high or 1 for e in estimates)])
    title = f"{pretrained.name}: all {len(first)} pairs give {speedup(first, second)}"
    show(title, ["Prompts", "Intervals", "Include 1", "Median upper end"], rows)


if __name__ == "__main__":
    run_benchmark(measure, pairs=192, sizes="4 12")
