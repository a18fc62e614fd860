"""Measures a training step's peak memory with a 152k vocabulary, at 1k and 10k supervised tokens. Linux only.

The logits' share is the peak, less that of the same step with a 1k vocabulary. Each step runs in a new process.
"""

import argparse
import multiprocessing
import re
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from bench.common import run_benchmark, show, trainer_on
from bench.synthetic import random_document, random_target
from conf.schema import Config
from distill.drafters.base import Corpus
from distill.runtime.device import Runtime
from train.data.features import TargetFeatures

VOCABULARIES = (151936, 1000)
SIZES = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 3}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}


def status(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024 / 1e6


def peak_megabytes(config: Config, vocabulary: int, tokens: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        target = random_target(Path(folder), Runtime.choose("cpu"), vocab_size=vocabulary, **SIZES, **HEADS)
        documents = [random_document(target, 16, tokens + 1)]
        features = TargetFeatures(target, config.drafter.feature_layers(target.pretrained))(documents)
        trainer = trainer_on(target, config, Corpus(documents, lambda _: features))
        before = status("VmRSS")
        Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
        trainer.step(0)
        return status("VmHWM") - before


def measure(config: Config, options: argparse.Namespace) -> None:
    config.drafter = replace(config.drafter, vocab_size=None, depth=options.depth)
    rows = []
    chunk = config.train.chunk
    for tokens, size in ((1000, chunk), (10000, chunk), (1000, chunk // 4), (1000, 1000 * options.depth)):
        config.train = replace(config.train, batch_size=1, chunk=size)
        peaks = []
        for vocabulary in VOCABULARIES:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peaks.append(process.submit(peak_megabytes, config, vocabulary, tokens).result())
        label = "none" if size >= tokens * options.depth else size
        rows.append([tokens, label, round(peaks[0]), round(peaks[0] - peaks[1])])
    show(f"{SIZES}, depth {options.depth}, fp32", ["Tokens", "Chunk", "Peak, MB", "Logits' share, MB"], rows)


if __name__ == "__main__":
    run_benchmark(measure, depth=2)
