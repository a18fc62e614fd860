"""Compares a finished run's speedup with the plan's forecast from an untrained draft and the true accept length.

Pass the run's own overrides, and its folder as draft=.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from bench.common import run_benchmark, show
from conf.schema import Config
from distill.batch import Document
from distill.files import read_json
from eval.costs import round_costs, typical, untrained
from eval.inputs import Inputs
from eval.plan import REPEATS


def measure(config: Config, options: argparse.Namespace) -> None:
    folder = Path(config.draft)
    bench = Inputs(config).bench
    report = read_json(folder / "report.json")
    lines = (folder / "samples.jsonl").read_text().splitlines()
    samples = [json.loads(line) for line in lines]
    prompts = [Document(tuple(sample["prompt_ids"]), ()) for sample in samples]
    document = typical(prompts, float(np.mean([len(sample["output_ids"]) for sample in samples])))
    depth = report["depth"]
    draft = untrained(config.drafter, bench.target, document).prepare_for_inference()
    (cost,) = round_costs(bench, draft, [depth], document, REPEATS)
    predicted = cost.speedup(report["accept_length"])
    measured = report["speedup"]["value"]
    row = [depth, report["accept_length"], predicted, measured, f"{predicted / measured - 1:+.1%}"]
    show(str(folder), ["Depth", "Accept length", "Predicted", "Measured", "Error"], [row])


if __name__ == "__main__":
    run_benchmark(measure)
