"""Estimates which standalone draft is fastest: one with fewer layers, a smaller head, or neither.

A shape is layers/head/training steps. Its accept length is replayed on training prompts that it did not see, and
combined with step times from one interleaved run into a decode-only estimate.
"""

import argparse
import functools
from collections.abc import Callable
from dataclasses import replace

import torch

from bench.common import drafting, interleave, run_benchmark, show, trainer_on
from conf.schema import Config
from distill import without_terms
from distill.drafters.base import Corpus
from distill.progress import progress
from distill.runtime.cache import KVCache
from eval.inputs import Inputs
from eval.prompts import read_data
from eval.replay import replay
from eval.stats import pooled_accept_length
from train.build import require_trainable
from train.data.corpus import CorpusBuilder


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    require_trainable(inputs)
    pretrained = inputs.pretrained
    data = read_data(inputs)
    target = inputs.target
    depths = config.eval.depths
    corpus = CorpusBuilder(inputs).from_prompts(data.splits.training)
    seen = corpus.documents[: -options.replies]
    unseen = corpus.documents[-options.replies :]
    prompt = without_terms(seen[0].prompt)
    cache = KVCache(target.runtime)

    def verify(depth: int) -> None:
        tokens = torch.tensor([prompt[: depth + 1]], device=target.runtime.device)
        target.logits(target.forward(cache, tokens, [len(prompt)]).final)

    calls: dict[str, Callable[[], object]] = {f"verify {d}": functools.partial(verify, d) for d in (0, *depths)}
    lengths = {}
    for shape in options.shapes.split():
        layers, vocabulary, steps = (None if part == "all" else int(part) for part in shape.split("/"))
        recipe = replace(config.drafter, layers=layers, vocab_size=vocabulary)
        settings = replace(config, drafter=recipe, train=replace(config.train, max_steps=steps or 1))
        trainer = trainer_on(target, settings, Corpus(seen, corpus.features))
        for step in progress(f"Training {shape}", range(steps or 0)):
            trainer.step(step)
        replays = replay(
            trainer.drafter,
            unseen,
            corpus.features,
            depth=max(depths),
            sampling=config.sampling,
            target=target,
        )
        for depth in depths:
            lengths[shape, depth] = pooled_accept_length([each.count(depth) for each in replays])
        calls[shape] = drafting(
            trainer.drafter.prepare_for_inference(), prompt, torch.zeros(len(prompt), 0), depth=depths[-1]
        )
    seconds = interleave(calls, 9, target.runtime.clock)
    rows = []
    for (shape, depth), length in lengths.items():
        token = seconds[shape] / depths[-1]
        estimate = length * seconds["verify 0"] / (seconds[f"verify {depth}"] + depth * token)
        rows.append([shape, depth, 1e3 * token, length, estimate])
    title = f"{pretrained.name}: a plain step takes {1e3 * seconds['verify 0']:.0f} ms"
    show(title, ["Layers/head/steps", "Depth", "Draft step, ms", "Accept length", "Estimated speedup"], rows)


if __name__ == "__main__":
    run_benchmark(measure, shapes="all/all/0 all/all/8 all/8192/8 24/all/8", replies=12)
