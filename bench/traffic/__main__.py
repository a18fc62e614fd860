"""Measures whole jobs on traffic as it is served: with a long shared prefix, under a schema, and on many adapters.

`--parts` names some of prefix, schema, adapters and many. All but `schema` take their questions from `data.path`, and
the last two also its answers. The part `schema` needs llama-server on PATH. Each job has a new cache.
"""

import argparse
from pathlib import Path

from bench.common import run_benchmark
from bench.traffic.adapters import compare_adapter_counts, compare_with_own_drafts
from bench.traffic.jobs import Jobs
from bench.traffic.prefix import compare_with_prefix
from bench.traffic.schema import compare_with_free_replies
from conf.schema import Config

_PARTS = {
    "prefix": compare_with_prefix,
    "schema": compare_with_free_replies,
    "adapters": compare_with_own_drafts,
    "many": compare_adapter_counts,
}


def measure(config: Config, options: argparse.Namespace) -> None:
    jobs = Jobs(config, Path(options.folder).absolute(), rows=options.rows, tested=options.tested)
    for part in options.parts.split():
        _PARTS[part](jobs)


if __name__ == "__main__":
    run_benchmark(measure, parts=" ".join(_PARTS), folder="runs/traffic", rows=192, tested=48)
