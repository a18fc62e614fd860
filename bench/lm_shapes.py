"""Which standalone draft is fastest: fewer layers, a smaller head, or neither?

Each shape trains for --steps. Its accept length is replayed on training prompts that it did not see, and combined
with step times from one interleaved run into a decode-only estimate.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from bench.common import drafting, interleave, run_benchmark, show
from conf.schema import Config
from distill.drafters.base import Corpus
from distill.progress import progress
from distill.runtime.cache import KVCache
from eval.inputs import load_bench
from eval.predict import predicted_accept_length
from train.prepare import build_corpus, check_inputs
from train.step import build_trainer


def measure(config: Config, options: argparse.Namespace) -> None:
    source, data = check_inputs(config)
    target, depth = load_bench(config, source).target, max(config.eval.depths)
    corpus = build_corpus(config, target, data.splits.training)
    unseen, seen = (
        Corpus(part, corpus.features)
        for part in (corpus.documents[-options.replies :], corpus.documents[: -options.replies])
    )
    prompt, cache = seen.documents[0].prompt, KVCache(target.runtime)

    def verify(width: int) -> None:
        tokens = torch.tensor([prompt[:width]], device=target.runtime.device)
        target.logits(target.read(cache, tokens, [len(prompt)]).final)

    arms: dict[str, Callable[[], object]] = {
        name: functools.partial(verify, w) for name, w in (("plain", 1), ("verify", depth + 1))
    }
    lengths = {}
    for shape in options.shapes.split():
        layers, vocabulary = (None if part == "all" else int(part) for part in shape.split("/"))
        recipe = replace(config.drafter, layers=layers, vocab_size=vocabulary)
        trainer = build_trainer(
            replace(config, drafter=recipe, train=replace(config.train, max_steps=options.steps)), target, seen
        )
        for step in progress(f"Training {shape}", range(options.steps)):
            trainer.step(step)
        lengths[shape] = predicted_accept_length(trainer.drafter, trainer.loss.teacher, unseen, depth)
        arms[shape] = drafting(trainer.drafter.tuned(), prompt, torch.zeros(len(prompt), 0), depth)
    seconds = interleave(arms, 9, target.runtime.clock)
    rows = [
        [shape, 1e3 * seconds[shape] / depth, length, length * seconds["plain"] / (seconds["verify"] + seconds[shape])]
        for shape, length in lengths.items()
    ]
    title = f"{source.name}, depth {depth}: plain {seconds['plain']:.3f} s, verifying {seconds['verify']:.3f} s"
    show(title, ["Layers/head", "Draft step, ms", "Accept length", "Estimated speedup"], rows)


if __name__ == "__main__":
    run_benchmark(measure, shapes="all/all all/8192 24/8192", steps=8, replies=16)
