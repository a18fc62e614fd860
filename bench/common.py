"""Holds what the benchmarks share. They all take the product's own config overrides."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from rich import box
from rich.console import Console
from rich.table import Table
from torch import Tensor

from conf.entry import run_command
from conf.schema import Config
from distill.drafters.base import Corpus, Proposer
from distill.drafters.proposal import Shape
from distill.progress import progress
from distill.runtime.cpu.fused import use_fast_kernels
from distill.runtime.cpu.matmul import fastest_products, products
from distill.runtime.device import Runtime
from distill.sampling import Sampler, Sampling
from distill.targets import Ends, Target, linear_of
from eval.inputs import Inputs
from train.build import build_trainer
from train.step import Trainer


def run_benchmark(job: Callable[[Config, argparse.Namespace], int | None], **defaults: object) -> None:
    """Run a benchmark as a command. Each keyword becomes an option, and all other arguments go to Hydra."""
    parser = argparse.ArgumentParser(description=sys.modules["__main__"].__doc__, allow_abbrev=False)
    for name, default in defaults.items():
        parser.add_argument(f"--{name.replace('_', '-')}", type=type(default), default=default, help=f"({default})")
    options, sys.argv[1:] = parser.parse_known_args()
    run_command(lambda config: job(config, options))


def interleave(
    calls: Mapping[str, Callable[[], object]], repeats: int, clock: Callable[[], float] = time.perf_counter
) -> dict[str, float]:
    """Time the functions in turn, and return the median seconds of each, after one warm-up call."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in progress("Timing", range(repeats + 1), leave=False):
        for name, call in calls.items():
            began = clock()
            call()
            seconds[name].append(clock() - began)
    return {name: statistics.median(times[1:]) for name, times in seconds.items()}


class Limits:
    """Probes the machine's memory bandwidth and matmul rate. Its probes are timed among the calls under test."""

    def __init__(self, runtime: Runtime) -> None:
        place: dict[str, Any] = {"device": runtime.device, "dtype": runtime.dtype}
        size = 8192 if runtime.device.type == "cuda" else 2048
        if runtime.device.type == "cuda":
            square = torch.randn(size, size, **place)
            self.products: dict[str, Callable[[], object]] = {"matmul": lambda: square @ square}
        else:  # Without the instructions for it, one such product in bf16 would take many seconds.
            has_int16 = runtime.training_precision == "int16"
            calls = products(size, size, has_int16)
            has_bf16 = fastest_products(has_int16) == "bf16"
            self.products = {name: call for name, call in calls.items() if name != "bf16" or has_bf16}
        self.bytes = 1 << 30
        self.flops = 2 * size**3
        memory = torch.ones(self.bytes // runtime.dtype.itemsize // 2048, 2048, **place)
        layer = use_fast_kernels(linear_of(memory), runtime.kernels)
        # The bandwidth is that of the faster way to read, so that a slow probe cannot flatter us.
        self.reads: dict[str, Callable[[], object]] = {"sum": memory.sum, "product": lambda: layer(memory[:1])}

    def bandwidth(self, seconds: Mapping[str, float]) -> float:
        return self.bytes / min(seconds[name] for name in self.reads)

    def matmul_rate(self, seconds: Mapping[str, float]) -> float:
        """Return the FLOP/s of the fastest way to multiply."""
        return self.flops / min(seconds[name] for name in self.products)


def drafting(draft: Proposer, tokens: Sequence[int], taps: Tensor, depth: int) -> Callable[[], None]:
    """Return a function that runs the draft's part of a greedy round, after `tokens`."""
    state = draft.start(tokens, taps[: len(tokens) - 1])
    sampler = Sampler(Sampling())

    def one_round() -> None:
        state.propose(Shape(depth), sampler)
        state.commit(tokens[:1], taps[:1])

    return one_round


def trainer_on(target: Ends, config: Config, corpus: Corpus) -> Trainer:
    """Build the config's trainer on a target that is loaded already."""
    return build_trainer(Inputs(config, ends_only=not isinstance(target, Target), loaded=target), corpus, config.train)


def show(title: str, columns: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    table = Table(*columns, box=box.MARKDOWN)
    for row in rows:
        table.add_row(*(f"{cell:.2f}" if isinstance(cell, float) else str(cell) for cell in row))
    print(title)
    Console(width=160, markup=False, highlight=False).print(table)
