"""What a training run would take in time, memory and disk, from a timed piece of each stage."""

import math
import resource
import shutil
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from conf.schema import Config
from distill.batch import Batch, Document
from distill.drafters.base import Corpus, Drafter
from distill.generation import ReplyWriter
from distill.objectives.base import Teacher
from distill.objectives.loss import Loss
from distill.optim import build_optimizers
from distill.target import Target
from eval.costs import RoundCost, corpus_of, pass_costs, timed

_ACCEPT_LENGTH = 2.0  # Assumed for the decoding that selection and the test do.


def training_cost(config: Config, target: Target, documents: Sequence[Document]) -> dict[str, float]:
    """Of one optimiser step. Call it before other drafts are built, since the peak of memory only rises."""
    corpus = corpus_of(target, documents, config.drafter.feature_layers(target.source))
    drafter, train = config.drafter.build(target, corpus), config.train
    optimizers = build_optimizers(drafter, train.optimizer, 0.0, train.weight_decay)
    length = fmean(len(document.tokens) for document in documents)
    anchors = fmean(len(document.anchors[: train.max_anchors]) for document in documents)
    room = min(train.micro_batch_tokens / length, (train.micro_batch_anchors or math.inf) / max(1, anchors))
    count = max(1, min(train.batch_size, int(room)))
    chosen = [documents[index % len(documents)] for index in range(count)]
    passing = min(_backward(config, target, drafter, corpus, chosen) for _ in range(2))
    updating = min(timed(target, lambda: [optimizer.step() for optimizer in optimizers]) for _ in range(2))
    states = (value for optimizer in optimizers for state in optimizer.state.values() for value in state.values())
    trainable = sum(parameter.nbytes for parameter in drafter.parameters() if parameter.requires_grad)
    peak = _peak_bytes(target.runtime.device)
    with tempfile.TemporaryDirectory() as folder:
        drafter.save(Path(folder))
        saved = sum(path.stat().st_size for path in Path(folder).iterdir())
    return {
        "step_seconds": passing * train.batch_size / count + updating,
        "peak_bytes": peak,
        "draft_bytes": saved,
        "state_bytes": trainable + sum(value.nbytes for value in states),
    }


def _backward(config: Config, target: Target, drafter: Drafter, corpus: Corpus, documents: list[Document]) -> float:
    train = config.train
    teacher = Teacher(target, drafter.vocabulary, config.sampling, train.greedy_temperature)
    loss = Loss(config.objective, teacher, config.drafter.depth, train.depth_decay, train.chunk)
    batch = Batch.pack(
        documents, target.runtime.device, [document.anchors[: train.max_anchors] for document in documents]
    )
    features = corpus.features(documents)

    def run() -> None:
        with target.runtime.autocast():
            value, _ = loss(drafter, batch, features)
        value.backward()

    return timed(target, run)


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def run_budget(
    config: Config, target: Target, typical: Document, count: int, step: dict[str, float], costs: Sequence[RoundCost]
) -> dict[str, Any]:
    """For `count` training prompts, from an empty cache."""
    train, select, cost = config.train, config.select, costs[-1]
    prompt, reply = len(typical.prompt), len(typical.reply)
    rows = min(
        count, ReplyWriter(target, config.sampling, reply, 0, config.replies.batch_size).rows_for(prompt + reply)
    )
    reading = cost.prefill * (prompt + reply) / prompt  # One pass of the target over a document.
    writing = cost.prefill + reply * pass_costs(target, [1], [rows], prompt + reply // 2)[rows][1] / rows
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
    race = select.timed_limit * (plain + shapes * drafted) if shapes > 1 else 0
    seconds = {
        "replies": count * (writing if config.replies.source == "target" else cached * reading),
        "training": steps * step_seconds,
        "selection": select.evaluations * select.limit * (drafted + reading) + race,
        "test": (config.eval.limit or count // 18) * (plain * (1 + config.eval.lookup) + drafted),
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
