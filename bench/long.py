"""Measures the memory of a training step and of a prefill, at a usual length and at ten times that. Linux only.

The target has the width and vocabulary of SmolLM2-135M, and three random layers. Each figure is from a new process.
"""

import argparse
import multiprocessing
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

import torch

from bench.common import run_benchmark, show, trainer_on
from bench.memory import status
from bench.synthetic import random_document, random_target
from conf.schema import Config
from distill import Document, Sampler, Sampling
from distill.drafters import Corpus, Shape
from distill.runtime import Runtime
from distill.targets import Features, Target
from eval.decode import decode
from eval.typical import build_untrained

SIZES = {"vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 9, "num_key_value_heads": 3, "head_dim": 64}


def _training(config: Config, target: Target, tokens: int) -> Callable[[], object]:
    """Return a call that builds a draft and takes a step on one document, all supervised, with its features."""
    width = len(config.drafter.feature_layers(target.pretrained)) * target.config.hidden_size

    def features(documents: Sequence[Document]) -> Features:
        rows = torch.randn(documents[0].length, width + target.config.hidden_size, dtype=torch.bfloat16).float()
        return Features(rows[:, :width], rows[:, width:])

    documents = [random_document(target, 16, tokens - 15)]
    own = replace(config, train=replace(config.train, batch_size=1))
    return lambda: trainer_on(target, own, Corpus(documents, features)).step(0)


def _evaluation(config: Config, target: Target, tokens: int) -> Callable[[], object]:
    draft = build_untrained(config.drafter, target, random_document(target, 16, 64)).prepare_for_inference()
    return lambda: decode(
        target, random_document(target, tokens, 0).prompt, 8, sampler=Sampler(Sampling()), draft=draft, shape=Shape(3)
    )


def _measured(config: Config, work: str, tokens: int) -> tuple[float, float]:
    with tempfile.TemporaryDirectory() as folder:
        target = random_target(Path(folder), Runtime.choose(**vars(config.runtime)), **SIZES, **HEADS)
        target = Target(target.pretrained, target.runtime, general=True) if work == "general" else target
        call = (_training if work == "training" else _evaluation)(config, target, tokens)
        before = status("VmRSS")
        began = time.perf_counter()
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        call()
        return status("VmHWM") - before, time.perf_counter() - began


def measure(config: Config, options: argparse.Namespace) -> None:
    rows = []
    for work in options.parts.split():
        longest = options.document if work == "training" else options.prompt
        for tokens in (longest // 10, longest):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak, seconds = process.submit(_measured, config, work, tokens).result()
            rows.append([work if work == "training" else f"evaluation, {work} path", tokens, round(peak), seconds])
    show(f"{SIZES}", ["Work", "Tokens", "Peak above the weights, MB", "Seconds"], rows)


if __name__ == "__main__":
    run_benchmark(measure, document=32000, prompt=20000, parts="training fast general")
