"""Compares a finished run's speedup with the plan's forecast from an untrained draft and the true accept length.

Pass the run's own overrides, and its folder as draft=.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from bench.common import run_benchmark, show
from conf.schema import Config
from distill import Document
from distill.files import read_json
from eval.costs import loop_costs
from eval.inputs import Inputs
from eval.typical import build_untrained, typical_document
from train.plan import REPEATS


def measure(config: Config, options: argparse.Namespace) -> None:
    folder = Path(config.draft)
    bench = Inputs(config).bench
    report = read_json(folder / "report.json")
    lines = (folder / "samples.jsonl").read_text().splitlines()
    samples = [json.loads(line) for line in lines]
    prompts = [Document(tuple(sample["prompt_ids"]), ()) for sample in samples]
    document = typical_document(prompts, float(np.mean([len(sample["output_ids"]) for sample in samples])))
    depth = report["depth"]
    draft = build_untrained(config.drafter, bench.target, document).prepare_for_inference()
    costs = loop_costs(bench, draft, [depth], document=document, repeats=REPEATS)
    predicted = costs.speedup(depth, report["accept_length"], len(document.reply))
    measured = report["speedup"]["value"]
    row = [depth, report["accept_length"], predicted, measured, f"{predicted / measured - 1:+.1%}"]
    show(str(folder), ["Depth", "Accept length", "Predicted", "Measured", "Error"], [row])


if __name__ == "__main__":
    run_benchmark(measure)
