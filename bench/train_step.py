"""Times the steps of EAGLE-3's derived recipe, with feeding and the optimiser, against the matmul rate.

The shallow steps, the deep ones and the probe of the rate take turns, and each step gets other replies.
"""

import argparse
import itertools
import statistics
from collections import defaultdict
from dataclasses import dataclass, replace

import torch

from bench.common import Limits, run_benchmark, show
from conf.schema import Config
from distill import Batch
from distill.drafters import Corpus
from distill.drafters.eagle3 import Eagle3
from distill.objectives.loss import Loss
from eval.inputs import Inputs
from eval.prompts import read_data
from train.build import build_trainer, require_trainable
from train.data.corpus import CorpusBuilder
from train.derive import with_recipe
from train.step import Trainer

_STEPS = 100_000  # Of the schedule. The timed ones are its first and its last.


def useful_flops(draft: Eagle3, batch: Batch, loss: Loss) -> float:
    """Count the linear layers' FLOPs that the loss depends on. Attention and the optimiser count as overhead."""
    rows = len(batch.tokens)
    anchors = len(batch.anchors)
    chain, valid = batch.chain(loss.depth)
    attention = draft.midlayer.self_attn
    head = draft.lm_head.weight
    scored = head.shape[1] * len((loss.narrowed or loss).teacher.vocabulary)
    keys_and_values = attention.k_proj.weight.numel() + attention.v_proj.weight.numel()
    layer = sum(parameter.numel() for parameter in draft.midlayer.parameters() if parameter.ndim == 2)
    return (
        4 * draft.fc.linear.weight.numel() * rows  # Its input needs no gradient.
        + 6 * keys_and_values * (rows - anchors)
        + (6 * layer + (6 if head.requires_grad else 4) * scored) * int(valid.sum())
        + 2 * scored * len(chain.unique())  # The teacher.
    )


def repeated_flops(draft: Eagle3, batch: Batch, depth: int) -> float:
    """Count those of the useful FLOPs that multiply a token's embedding again, which a CPU in bf16 skips."""
    attention = draft.midlayer.self_attn
    queries = attention.q_proj.weight.numel() // 2
    keys_and_values = attention.k_proj.weight.numel()  # Half of each.
    again = int(batch.chain(depth)[1].sum()) - len(batch.labels.unique())
    return 6 * (keys_and_values * (len(batch.tokens) - len(batch.anchors)) + (queries + keys_and_values) * again)


@dataclass(frozen=True)
class Step:
    seconds: float
    replies: float
    useful: float  # FLOPs.
    repeated: float


def take_step(trainer: Trainer, number: int) -> Step:
    draft = trainer.drafter
    if not isinstance(draft, Eagle3):
        raise SystemExit("This benchmark is for drafter=eagle3.")
    began = draft.runtime.clock()
    trainer.step(number)
    seconds = draft.runtime.clock() - began
    samples, plan = trainer.feed.step(number)
    batches = []
    for micro in plan:
        documents, anchors = zip(*micro.samples, strict=True)
        batches.append(Batch.pack(documents, torch.device("cpu"), anchors))
    return Step(
        seconds=seconds,
        replies=len(samples),
        useful=sum(useful_flops(draft, batch, trainer.loss) for batch in batches),
        repeated=sum(repeated_flops(draft, batch, trainer.loss.depth) for batch in batches),
    )


def mean_step(steps: list[Step], weights: list[float] | None = None) -> Step:
    return Step(**{name: statistics.fmean([vars(step)[name] for step in steps], weights) for name in vars(steps[0])})


def time_steps(inputs: Inputs, corpus: Corpus, *, warmup: int, repeats: int) -> None:
    """Print the means of the shallow steps, of the deep ones, and of a run that has its share of each."""
    config = inputs.config
    train = replace(config.train, max_steps=_STEPS, minutes=None)
    firsts = {"shallow": 0, "deep": _STEPS - warmup - repeats}
    trainers = {name: build_trainer(inputs, corpus, train, resumes=True) for name in firsts}
    runtime = inputs.runtime
    limits = Limits(runtime)
    steps = defaultdict[str, list[Step]](list)
    probes = defaultdict[str, list[float]](list)
    for index, name in itertools.product(range(warmup + repeats), firsts):
        steps[name].append(take_step(trainers[name], firsts[name] + index))
        for path, product in limits.products.items():
            began = runtime.clock()
            product()
            probes[path].append(runtime.clock() - began)
    rate = limits.matmul_rate({path: statistics.median(seconds) for path, seconds in probes.items()})
    means = {f"depth {trainers[name].loss.depth}, {name}": mean_step(steps[name][warmup:]) for name in firsts}
    share = config.drafter.deepening(max(config.eval.depths)).share
    means["the whole run"] = mean_step(list(means.values()), [1 - share, share])
    rows = []
    for name, step in means.items():
        shares = [100 * flops / step.seconds / rate for flops in (step.useful, step.useful - step.repeated)]
        rows.append([name, step.seconds, step.replies / step.seconds, *shares])
    sizes = f"{train.batch_size} replies a step, a vocabulary of {len(trainers['deep'].drafter.vocabulary)}"
    columns = ["Steps", "Seconds", "Replies/s", "Of the matmul rate, %", "Counting each token's embedding once, %"]
    show(f"{inputs.pretrained.name}: {sizes}; {rate / 1e9:.0f} GFLOP/s", columns, rows)


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    require_trainable(inputs)
    data = read_data(inputs)
    inputs = with_recipe(inputs.with_traffic(data.summary), data.summary)
    count = inputs.config.train.batch_size * (options.warmup + options.repeats)
    corpus = CorpusBuilder(inputs).from_prompts(data.splits.training[:count])
    time_steps(inputs, corpus, warmup=options.warmup, repeats=options.repeats)


if __name__ == "__main__":
    run_benchmark(measure, warmup=4, repeats=12)
