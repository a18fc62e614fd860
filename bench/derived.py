"""Trains variants of the derived recipe on one target's cached replies, and replays each on held-out training prompts.

`--variants` holds sets of overrides, parted by `;`. Each is held against the first, and what it leaves unset is
derived. With `--seconds`, all train for that much CPU time.
"""

import argparse
import time
from dataclasses import replace

from bench.common import run_benchmark
from conf.compose import compose_config
from conf.schema import Config
from distill.data import Data
from distill.drafters import Corpus
from eval.inputs import Inputs
from eval.prompts import read_data
from eval.replay import replay
from eval.stats import paired_ratio
from train.build import build_trainer
from train.data.corpus import CorpusBuilder
from train.derive import with_recipe
from train.step import Trainer

_DEPTH = 7


def compare_variants(config: Config, options: argparse.Namespace) -> None:
    """Print a line for each variant as it ends. The target is loaded once."""
    shared = Inputs(config)
    data = read_data(shared)
    shared.training_target  # noqa: B018  The variants' inputs then share it.
    reference = None
    for variant in options.variants.split(";"):
        own = compose_config([*config.overrides, *variant.split()])
        inputs = with_recipe(shared.with_config(own).with_traffic(data.summary), data.summary)
        training, held_out = _corpora(inputs, data, unseen=options.unseen)
        trainer = build_trainer(inputs, training, replace(inputs.config.train, minutes=options.seconds / 60 or None))
        seconds = _train(trainer)
        replays = replay(
            trainer.drafter.eval(),
            held_out.documents,
            held_out.features,
            depth=_DEPTH,
            sampling=inputs.config.sampling,
            target=inputs.target,
        )
        counts = [each.count(_DEPTH) for each in replays]
        length = sum(tokens for tokens, _ in counts) / sum(rounds for _, rounds in counts)
        line = f"[{variant.strip()}] rate {trainer.lr:g}, {trainer.steps} steps, {seconds:.0f} s: {length:.3f}"
        if reference:
            ratio = paired_ratio(counts, reference)
            line += f", {ratio.value:.1%} of the first ({ratio.low or 0:.1%} to {ratio.high or 0:.1%})"
        print(line, flush=True)
        reference = reference or counts


def _corpora(inputs: Inputs, data: Data, *, unseen: int) -> tuple[Corpus, Corpus]:
    """Return the replies to train on, and those to score. A warm start can train on `unseen` held-out prompts."""
    builder = CorpusBuilder(inputs)
    selection = data.splits.selection
    scored = len(selection) - unseen
    training = selection[scored:] if unseen else data.splits.training
    return builder.from_prompts(training), builder.from_prompts(selection[:scored])


def _train(trainer: Trainer) -> float:
    """Take all steps, and return their CPU time, which other jobs on the machine do not lengthen."""
    began = time.process_time()
    taken = 0
    while taken < trainer.steps:
        trainer.step(taken)
        taken += 1
        trainer.pace(taken, time.process_time() - began)
    return time.process_time() - began


if __name__ == "__main__":
    run_benchmark(compare_variants, variants="", seconds=0.0, unseen=0)
