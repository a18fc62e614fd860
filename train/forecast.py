"""Forecasts the time, memory and disk that a training run would take, by timing a piece of each stage."""

import math
import resource
import shutil
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from conf.schema import Config
from distill import Document, Sampler, Sampling, log
from distill.data import Conversation
from distill.drafters import Recipe
from distill.targets import ReplyWriter, Target
from eval.costs import RoundCost, corpus_of, pass_costs, round_costs, timed, typical, untrained
from eval.decode import Decoding
from eval.measure import Bench
from eval.report.words import CANNOT_PAY
from train.inputs import TrainingInputs

_ACCEPT_LENGTH = 2.0  # Assumed for the decoding that selection and the test do.


def log_round_costs(
    recipe: Recipe, bench: Bench, prompts: Sequence[Conversation], depths: Sequence[int], lengths: Sequence[float]
) -> None:
    """Log what a round of the run's own draft costs at each depth, and its speedup at the accept `lengths`."""
    document = typical([Document(each.prompt, each.prompt) for each in prompts[:64]], bench.max_new_tokens)
    costs = round_costs(bench, untrained(recipe, bench.target, document).prepare_for_inference(), depths, document, 3)
    log.info("Plan: a plain step takes %.1f ms.", 1e3 * costs[0].plain)
    for cost in costs:
        speedups = ", ".join(f"{cost.speedup(n):.2f}x at {n:g}" for n in lengths if n <= cost.depth + 1)
        even = "never breaks even" if cost.break_even is None else f"breaks even at accept length {cost.break_even:.2f}"
        log.info("  Depth %d: a whole round takes %.1f ms and %s; %s.", cost.depth, 1e3 * cost.round, even, speedups)
    if all(cost.break_even is None for cost in costs):
        log.warning("Warning: %s", CANNOT_PAY)


def step_cost(inputs: TrainingInputs, documents: Sequence[Document]) -> dict[str, float]:
    """Time the real training step on one micro-batch, and scale it up to the whole batch.

    Call it before other drafts are built, since it also reads the peak of memory, which only rises.
    """
    target, train = inputs.target, inputs.config.train
    length = fmean(len(document.tokens) for document in documents)
    anchors = fmean(len(document.anchors[: train.max_anchors]) for document in documents)
    room = min(train.micro_batch_tokens / length, (train.micro_batch_anchors or math.inf) / max(1, anchors))
    count = max(1, min(train.batch_size, int(room)))
    trainer = inputs.trainer(corpus_of(target, documents, inputs.taps), replace(train, batch_size=count, max_steps=3))
    seconds = min(trainer.step(number)["train/step_seconds"] for number in range(2))
    if count < train.batch_size:  # The other micro-batches share the optimisers' update.
        seconds += (train.batch_size / count - 1) * timed(target, lambda: trainer.accumulate(2))
    states = (value for each in trainer.optimizers for state in each.state.values() for value in state.values())
    trainable = (parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad)
    cost = {"step_seconds": seconds, "peak_bytes": _peak_bytes(target.runtime.device)}
    with tempfile.TemporaryDirectory() as folder, trainer.parallel.gathered() as drafter:
        drafter.save(Path(folder))
        cost["draft_bytes"] = sum(path.stat().st_size for path in Path(folder).iterdir())
    return cost | {"state_bytes": sum(tensor.nbytes for tensor in (*trainable, *states))}


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_budget(
    config: Config, target: Target, typical: Document, count: int, step: dict[str, float], costs: Sequence[RoundCost]
) -> dict[str, Any]:
    """Forecast the time, memory and disk of every stage, for `count` training prompts and an empty cache."""
    train, select, cost = config.train, config.select, costs[-1]
    prompt, reply = len(typical.prompt), len(typical.reply)
    writer = ReplyWriter(target, config.sampling, reply, 0, config.replies.batch_size)
    rows = min(count, writer.rows_for(prompt + reply))
    fast, greedy = target.for_training(), Sampler(Sampling())
    prefill = min(Decoding(fast, typical.prompt, greedy).result.seconds for _ in range(2))
    reading = prefill * (prompt + reply) / prompt  # One pass of the target over a document.
    writing = prefill + reply * pass_costs(fast, [1], [rows], prompt + reply // 2)[rows][1] / rows
    taps = {*config.drafter.feature_layers(target.source), *config.features.taps}
    features = count * (prompt + reply) * (len(taps) + 1) * target.config.hidden_size * torch.bfloat16.itemsize
    root = Path(config.cache.dir).expanduser().absolute()
    free = shutil.disk_usage(next(path for path in (root, *root.parents) if path.exists())).free
    fits = features <= min(config.features.max_gb * 1e9, free / 2)
    cached = config.features.mode == "cache" or (config.features.mode == "auto" and fits)

    step_seconds = step["step_seconds"] + (not cached) * train.batch_size * reading
    steps = train.max_steps or math.ceil(train.epochs * count / train.batch_size)
    if train.minutes:
        steps = min(train.max_steps or sys.maxsize, math.ceil(60 * train.minutes / step_seconds))
    plain = cost.prefill + cost.reply_tokens * cost.plain
    drafted = plain / cost.speedup(_ACCEPT_LENGTH)
    shapes = select.finalists * len(costs) * (1 + len(config.eval.tree_nodes))
    timing_finalists = select.timed_limit * (plain + shapes * drafted) if shapes > 1 else 0
    seconds = {
        "replies": count * (writing if config.replies.source == "target" else cached * reading),
        "training": steps * step_seconds,
        "selection": select.evaluations * select.limit * (drafted + reading) + timing_finalists,
        "test": (config.eval.limit or count // 18)
        * (plain * (1 + config.eval.lookup) + (1 + config.eval.with_lookup) * drafted),
    }
    disk = {"features": features * cached, "replies": count * reply * 4}
    # While a checkpoint and the state are saved anew, the old ones still exist.
    disk["run"] = round((select.finalists + 2) * step["draft_bytes"] + 2 * step["state_bytes"])
    return {
        "prompts": count,
        "steps": steps,
        "seconds": seconds,
        "disk_bytes": disk,
        "free_disk_bytes": free,
        "memory_bytes": step["peak_bytes"] + rows * target.cache_bytes(prompt + config.reply_tokens),
    }
