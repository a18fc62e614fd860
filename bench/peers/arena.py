"""Gives every trial the same replies and features, trains it by the CPU's clock, and scores it by the same replay."""

import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from bench.peers.entries import VERSIONS, learner_class
from bench.peers.learner import Learner, Terms
from bench.peers.ours import Ours, source_key
from bench.peers.trials import BLOCK, DEPTH, OURS, Outcome, Trial
from conf.compose import compose_config
from conf.schema import Config
from distill import atomic, digest, require
from distill.data import Conversation
from distill.drafters import Corpus
from eval.inputs import Inputs
from eval.prompts import read_data
from eval.replay import Replay, load_for_replay, replay
from train.data.corpus import CorpusBuilder
from train.derive import with_recipe

_CHECKED = 8  # The replies on which a peer's own count is held against our replay.
_ONE_REPLY = ("replies.per_prompt=1", "train.share_prefixes=false")  # The peers take no dialogues.


class Paused(Exception):
    """Says that the command's time is up. All work so far is stored."""


@dataclass(frozen=True)
class Corpora:
    training: Corpus
    selection: Corpus
    test: Corpus


class Arena:
    """Runs trials on the replies that a config names. `block` holds the overrides that choose our block drafter."""

    def __init__(self, config: Config, *, block: Sequence[str], minutes: float = 0.0) -> None:
        self.deadline = time.monotonic() + 60 * minutes if minutes else float("inf")
        self.block = block
        self.shared = Inputs(config)
        require(self.shared.runtime.device.type == "cpu", "This benchmark counts CPU time. Set runtime.device=cpu.")
        self.precision = self.shared.runtime.training_precision or "fp32"
        self.data = read_data(self.shared)
        self.replies = len(self.data.splits.training)
        self.inputs = self._derived(self.replies, [])
        own = self.inputs.config
        require(own.sampling.greedy, "This benchmark scores greedy replies. Set sampling.temperature=0.")
        target = self.inputs.pretrained
        self.terms = Terms(
            taps=own.drafter.feature_layers(target),
            vocab_size=own.drafter.vocab_size or target.config.vocab_size,
            layer=own.drafter.layer_settings(target.config),
        )

    def _derived(self, replies: int, overrides: Sequence[str]) -> Inputs:
        """Return the inputs of a job that has only so many of the prompts."""
        config = compose_config([*self.shared.config.overrides, *_ONE_REPLY, *overrides])
        summary = self.data.summary | {"used": self.data.summary["used"] | {"training": replies}}
        return with_recipe(self.shared.with_config(config).with_traffic(summary), summary)

    @cached_property
    def corpora(self) -> Corpora:
        """Get a reply to each prompt. One corpus holds all, so that the cache is opened once."""
        splits = self.data.splits
        whole = CorpusBuilder(self.inputs).from_prompts([*splits.training, *splits.selection, *splits.test])
        written = {document.prompt: document for document in whole.documents if document.anchors}

        def part(conversations: Sequence[Conversation]) -> Corpus:
            return Corpus([written[each.prompt] for each in conversations if each.prompt in written], whole.features)

        return Corpora(part(splits.training), part(splits.selection), part(splits.test))

    def _corpora_of(self, trial: Trial) -> tuple[Corpus, Corpus]:
        """Return the replies that a trial trains on, and those that score it."""
        corpora = self.corpora
        training = Corpus(corpora.training.documents[: trial.replies], corpora.training.features)
        return training, corpora.selection if trial.is_search else corpora.test

    def context(self, trial: Trial) -> Any:
        """Return all that a trial's result depends on, besides the trial itself."""
        keys = [corpus.key for corpus in self._corpora_of(trial)]
        shared: list[Any] = [*keys, self.inputs.pretrained.fingerprint, self.precision]
        shared += [self.inputs.config.seed, torch.get_num_threads(), digest(asdict(self.terms))]
        if trial.side == OURS:
            return [*shared, source_key(), sorted(self.shared.config.overrides), self._overrides(trial)]
        return [*shared, VERSIONS[trial.side]]

    def _overrides(self, trial: Trial) -> list[str]:
        """Return what sets our trial's amount of work, and gives our block drafter the peers' taps and vocabulary."""
        overrides = []
        if trial.kind == BLOCK:
            taps = ",".join(map(str, self.terms.taps))
            overrides += [f"drafter.taps=[{taps}]", f"drafter.vocab_size={self.terms.vocab_size}", *self.block]
        if trial.batch_size:
            overrides += [f"train.batch_size={trial.batch_size}", "train.epochs=1"]
        if trial.seconds:
            overrides.append(f"train.minutes={trial.seconds / 60}")
        return overrides

    def learner(self, trial: Trial) -> tuple[Learner, float]:
        """Build a trial's draft, and return it with the CPU time of that. Imports and the target's loading are free."""
        corpus, _ = self._corpora_of(trial)
        if trial.side == OURS:
            inputs = self._derived(trial.replies, self._overrides(trial))
            began = time.process_time()
            return Ours(inputs, corpus), time.process_time() - began
        peer = learner_class(trial.side)
        began = time.process_time()
        learner = peer(trial, self.terms, target=self.inputs.target, corpus=corpus, seed=self.inputs.config.seed)
        return learner, time.process_time() - began

    def run(self, trial: Trial, paused: Path) -> Outcome:
        """Train and score a trial, from the state in `paused` if an earlier command has left one."""
        if time.monotonic() > self.deadline:
            raise Paused
        learner, building = self.learner(trial)
        seconds = train(learner, paused, spent=building, deadline=self.deadline)
        _, held_out = self._corpora_of(trial)
        replays = self._replay(learner, held_out)
        checked = replays[:_CHECKED]
        return Outcome(
            trial,
            steps=learner.steps,
            seconds=seconds,
            counts=[each.count(DEPTH) for each in replays],
            accuracy=fmean(chances[0] for each in checked for chances in each.chances),
            own_accuracy=learner.own_accuracy([each.document for each in checked], held_out),
        )

    def _replay(self, learner: Learner, held_out: Corpus) -> list[Replay]:
        """Save the draft by its trainer's code, load it as a user's draft, and replay it in training's precision."""
        with tempfile.TemporaryDirectory() as folder:
            learner.save(Path(folder))
            draft = load_for_replay(folder, self.inputs.target)
            draft.runtime = replace(draft.runtime, dtype=draft.runtime.training_dtype)
            return replay(draft, held_out.documents, held_out.features, DEPTH)


def train(learner: Learner, paused: Path, *, spent: float, deadline: float) -> float:
    """Take all steps, and return `spent` with their CPU time. At the deadline, store the state and raise `Paused`."""
    taken = 0
    if paused.exists():
        taken, spent, states = torch.load(paused, weights_only=True)
        for part, state in zip(learner.parts, states, strict=True):
            part.load_state_dict(state)
        learner.pace(taken, spent)
    while taken < learner.steps:
        began = time.process_time()
        learner.step(taken)
        spent += time.process_time() - began
        taken += 1
        learner.pace(taken, spent)
        if time.monotonic() > deadline:
            with atomic(paused) as scratch:
                torch.save((taken, spent, [part.state_dict() for part in learner.parts]), scratch)
            raise Paused
    return spent
