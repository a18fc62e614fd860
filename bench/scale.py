"""Times reading, tokenising and splitting at two sizes. The time should grow in proportion, and the memory hardly."""

import argparse
import itertools
import json
import multiprocessing
import random
import resource
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from bench.common import run_benchmark, show
from conf.schema import Config
from eval.inputs import Inputs
from eval.prompts import read_data


def _read(config: Config) -> tuple[float, float, int, int]:
    inputs = Inputs(config)
    pretrained = inputs.pretrained
    pretrained.tokenizer  # noqa: B018  Loading it is no part of the time.
    began = time.perf_counter()
    data = read_data(inputs)
    seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return (
        seconds,
        peak,
        data.summary["conversations"],
        sum(len(c.prompt) for c in data.splits.test) // len(data.splits.test),
    )


def _log(text: Callable[[], str], turns: int) -> Iterator[dict[str, Any]]:
    """Yield a request for each turn of endless conversations. Each repeats its history, and every fourth says yes."""
    while True:
        messages: list[dict[str, str]] = []
        for turn in range(turns):
            messages = [*messages, {"role": "user", "content": "Yes." if turn % 4 == 3 else text()}]
            yield {"messages": messages}
            messages = [*messages, {"role": "assistant", "content": text()}]


def measure(config: Config, options: argparse.Namespace) -> None:
    vocabulary = sorted(
        word for word in Inputs(config).pretrained.tokenizer.get_vocab() if word.isascii() and word.isalnum()
    )
    rng = random.Random(0)
    rows = list[list[float]]()
    for count in map(int, options.rows.split()):
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as file:
            rows_written = itertools.islice(
                _log(lambda: " ".join(rng.choices(vocabulary, k=options.words)), options.turns), count
            )
            file.writelines(json.dumps(row) + "\n" for row in rows_written)
            file.flush()
            with multiprocessing.get_context("spawn").Pool(1) as pool:  # A process each, for its own peak.
                data = replace(config.data, path=str(Path(file.name)), limit=None)
                seconds, peak, kept, tokens = pool.apply(_read, [replace(config, data=data)])
        rows.append([count, kept, tokens, seconds, seconds / (rows[0][3] if rows else seconds), peak])
    show(
        str(config.target.model),
        ["Rows", "Conversations", "Tokens a row", "Seconds", "Over the first", "Peak, GB"],
        rows,
    )


if __name__ == "__main__":
    run_benchmark(measure, rows="100000 1000000", words=20, turns=1)
