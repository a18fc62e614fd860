"""Distils the draft, and returns the checkpoints of the highest accept length. The loop saves its own snapshots."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from distill import Finding, atomic, log, tally
from distill.checksums import add_checksums
from distill.data import Data
from distill.drafters import Corpus, Drafter, coverage, untrained_sibling
from distill.files import keep_private
from distill.run import RunFolder, ranks
from distill.run.leaks import HASHES_FILE, Hashes, hash_prompts, training_hashes, write_hashes
from distill.runtime import needing_memory
from eval.conditions import write_origin
from eval.inputs import Inputs
from eval.judges import Judge
from eval.result import SIBLING
from eval.stored import write_template
from train.budget import Budget
from train.build import build_trainer
from train.data.remote import FetchedFeatures
from train.data.stored_corpus import CORPUS
from train.loop import Evaluation, train
from train.rehearsal import rehearse_step
from train.stages.start import note_findings, run_findings
from train.step import Trainer
from train.stored.resume import newest_snapshot, saved_snapshots
from train.tracking import Tracker

_LEAST_COVERAGE = 0.9
FREE_MEMORY = (
    "Set distributed.fsdp=true or runtime.cuda_graphs=false, with which the run resumes. "
    "For a target that leaves too little room, start anew with features.mode=engine."
)


class Finalists(NamedTuple):
    steps: int  # The steps that training took.
    checkpoints: dict[str, Path]  # By name.


def fit_step_sizes(run: RunFolder, inputs: Inputs, data: Data) -> dict[str, Any]:
    """Take the worst step, unless the replies are written already. Return the keys of `train` that it had to lower."""
    return {} if ranks.on_main((run.path / CORPUS).exists) else rehearse_step(inputs, data.summary)


def train_draft(
    run: RunFolder, judge: Judge, corpus: Corpus, *, sizes: dict[str, Any], data: Data, budget: Budget, tracker: Tracker
) -> Finalists:
    """Train or resume, with `sizes` for those keys of `train`. The judge measures each checkpoint's accept length."""
    inputs = judge.inputs
    if inputs.config.run.minutes and not budget.sizes:  # The run began with no budget.
        budget.size_evaluation(judge, data, data.splits.selection)
    judge.connect()
    engine = run.settings()["config"].get("serve.engine")  # Naming another must not change the draft in mid-run.
    settings = replace(budget.train_config(), **sizes)
    trainer = build_trainer(inputs, corpus, settings, engine=engine, resumes=bool(newest_snapshot(run.path)))
    batch_size = inputs.config.train.batch_size if trainer.feed.splits else trainer.config.batch_size
    if batch_size < ranks.replicas():
        log.warning("train.batch_size is for all ranks together, so with %d documents a step some idle.", batch_size)
    if not ranks.on_main(lambda: saved_snapshots(run.path)):
        note_findings(run, "training", ranks.on_main(lambda: list(_draft_findings(trainer, corpus))))
    writer = _CheckpointWriter(run, inputs, corpus)
    if isinstance(corpus.features, FetchedFeatures):
        corpus.features.remote.servers.require_room(writer.longest_document)
        note_findings(run, "features", corpus.features.remote.findings())
    tracker.show_findings(run_findings(run, inputs, data))
    prompts = budget.selection_prompts(data)

    @needing_memory("in an evaluation", FREE_MEMORY)
    def evaluate(path: Path) -> Evaluation:
        """Save a checkpoint and measure the saved files, so that a fault in saving shows during training."""
        with trainer.parallel.gathered() as drafter:
            ranks.on_main(lambda: writer.save(drafter, path))
            return Evaluation(*judge.accept_length(str(path), drafter, prompts=prompts, features=corpus.features))

    checkpoints = train(trainer, evaluate, budget.select, tracker=tracker, folder=run.path)
    return Finalists(trainer.steps, checkpoints)


@dataclass
class _CheckpointWriter:
    """Saves a draft with the records that travel with it: its origin, its template and its training prompts."""

    run: RunFolder
    inputs: Inputs
    corpus: Corpus

    @cached_property
    def longest_document(self) -> int:
        return tally(self.corpus.documents).longest

    @cached_property
    def _prompt_hashes(self) -> Hashes:
        """Hash the prompts that the draft has been trained on, in this run or before it."""
        renderer = self.inputs.renderer
        init = self.inputs.config.drafter.init
        own = hash_prompts((turn.prompt for document in self.corpus.documents for turn in document.turns()), renderer)
        earlier = training_hashes(self.inputs.resolve_draft(init), renderer) if init else None
        return own if earlier is None else np.concatenate([own, earlier])

    def save(self, drafter: Drafter, path: Path) -> None:
        inputs = self.inputs
        others = {"stop_tokens": self.run.settings(inputs.pretrained)["stop_tokens"]}
        if sibling := untrained_sibling(inputs.config.drafter):
            others[SIBLING] = sibling
        with atomic(path, is_model=True) as scratch:
            scratch.mkdir()
            drafter.save(scratch)
            add_checksums(scratch)
            write_hashes(scratch, self._prompt_hashes)
            write_template(scratch, inputs.config, inputs.renderer)
            if not (scratch / "tokenizer_config.json").exists():
                inputs.pretrained.copy_tokenizer(scratch)
            write_origin(scratch, inputs, self.longest_document, **others)
        keep_private(path / HASHES_FILE)


def _draft_findings(trainer: Trainer, corpus: Corpus) -> Iterator[Finding]:
    """Log the draft's size, and say if its vocabulary holds too little of the replies."""
    millions = sum(p.numel() for p in trainer.drafter.parameters() if p.requires_grad) / 1e6
    covered = coverage(corpus.documents, trainer.drafter.vocabulary)
    log.info("Draft: %.1fM trainable parameters; it can propose %.1f%% of the reply tokens.", millions, 100 * covered)
    if covered < _LEAST_COVERAGE:
        fault = f"The draft's vocabulary holds only {covered:.0%} of the reply tokens, and each other one ends a round."
        yield Finding("low_coverage", f"{fault} Raise drafter.vocab_size.")
