"""Takes real training steps on a GPU on paper, and gives what a step costs one of several replicas."""

import gc
import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from conf.schema import Config
from distill import Document
from distill.drafters import Corpus
from distill.targets import Features
from eval.costs import time_call
from eval.inputs import Inputs
from train.build import build_trainer
from train.data.features import TargetFeatures
from train.forecast import StepCost
from train.paper.device import PaperTarget
from train.rehearsal import worst_documents
from train.step import Trainer
from train.timing import micro_batch_size, snapshot_bytes

_STEPS = 1000  # Training is deepest in the last.


def blank_corpus(target: PaperTarget, documents: Sequence[Document], taps: tuple[int, ...]) -> Corpus:
    """Build a corpus whose features take memory and no time, as those of a cache or a server do."""
    hidden = target.config.hidden_size

    def features(chosen: Sequence[Document]) -> Features:
        rows = target.head_weight.new_empty(sum(each.length for each in chosen), (len(taps) + 1) * hidden)
        return Features(*rows.split([len(taps) * hidden, hidden], -1))

    return Corpus(documents, features)


def paper_step(config: Config, target: PaperTarget, typical: Document, replicas: int = 1) -> StepCost:
    """Cost a step on documents like `typical`, with their features at hand."""
    meter = target.runtime.meter
    own = math.ceil(config.train.batch_size / replicas)
    count = min(own, 2 * micro_batch_size(config.train, [typical]))  # The second meets the gradients of the first.
    corpus = blank_corpus(target, [typical] * count, config.drafter.feature_layers(target.pretrained))
    trainer = _warm_trainer(config, target, corpus)
    meter.reset_peak()
    passes = time_call(target, lambda: trainer.accumulate(1)) * own / count
    update = time_call(target, lambda: trainer.update(1))
    summing = meter.clock.gpu.summing_seconds(_gradient_bytes(trainer), replicas)
    if config.train.optimizer == "muon":  # The ranks divide the matrices, and send each other the updates in bf16.
        update = update / min(replicas, len(trainer.optimizers[0].state)) + summing / 4
    return StepCost(
        passes + update + summing,
        peak_bytes=meter.peak - _sharded_away(config, trainer, replicas),
        draft_bytes=sum(each.numel() for each in trainer.drafter.parameters()) * target.runtime.dtype.itemsize,
        snapshot_bytes=snapshot_bytes(trainer),
    )


def worst_peak(config: Config, target: PaperTarget, longest: tuple[int, int], replicas: int = 1) -> int:
    """Return the peak of the step that a real run rehearses, given the tokens of its `longest` prompt and reply."""
    own = replace(config.train, batch_size=math.ceil(config.train.batch_size / replicas))
    documents = worst_documents(own, *longest, vocab_size=target.vocab_size)
    taps = config.drafter.feature_layers(target.pretrained)
    corpus = blank_corpus(target, documents, taps)
    if not config.has_remote_layers:
        corpus = Corpus(documents, TargetFeatures(target, taps))
    trainer = _warm_trainer(config, target, corpus)
    if len(documents) > 1:  # Any of them may come after another.
        _give_gradients(trainer)
    meter = target.runtime.meter
    meter.reset_peak()
    trainer.step(_STEPS - 1)
    return meter.peak - _sharded_away(config, trainer, replicas)


def _gradient_bytes(trainer: Trainer) -> int:
    return sum(each.nbytes for each in trainer.drafter.parameters() if each.requires_grad)


def _sharded_away(config: Config, trainer: Trainer, replicas: int) -> int:
    """Return the bytes that FSDP2 spares a rank: the others' weights and moments, less its own share of gradients."""
    if replicas == 1 or not config.distributed.fsdp:
        return 0
    return (snapshot_bytes(trainer) * (replicas - 1) - _gradient_bytes(trainer)) // replicas


def _give_gradients(trainer: Trainer) -> None:
    for parameter in trainer.drafter.parameters():
        parameter.grad = torch.empty_like(parameter) if parameter.requires_grad else None


def _warm_trainer(config: Config, target: PaperTarget, corpus: Corpus) -> Trainer:
    """Build a trainer whose steps take the whole corpus, and whose optimisers have their state."""
    gc.collect()  # Frees any earlier one.
    train = replace(config.train, batch_size=len(corpus.documents), max_steps=_STEPS, minutes=None, compile=False)
    trainer = build_trainer(Inputs(config, loaded=target), corpus, train, engine=config.serve.engine, resumes=True)
    _give_gradients(trainer)
    # torch refuses to begin a fused optimiser on the meta device, but goes on with one.
    fused = [group for each in trainer.optimizers for group in each.param_groups if group.get("fused")]
    for group in fused:
        group["fused"] = False
    trainer.update(0)
    for group in fused:
        group["fused"] = True
    return trainer
