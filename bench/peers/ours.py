"""Trains our drafts by the derived recipe."""

import time
from dataclasses import replace
from pathlib import Path

from bench.peers.learner import Learner
from distill import digest, file_digest
from distill.drafters import Corpus
from eval.inputs import Inputs
from train.build import build_trainer

_ROOT = Path(__file__).parents[2]
_PRODUCT = ("conf", "distill", "eval", "train")


class Ours(Learner):
    """Takes the steps of the product's own trainer."""

    def __init__(self, inputs: Inputs, corpus: Corpus) -> None:
        began = time.process_time()
        self.trainer = build_trainer(inputs, corpus, inputs.config.train)
        self.building = time.process_time() - began
        if minutes := self.trainer.config.minutes:  # The start that we write into a new draft is paid from that time.
            self.trainer.config = replace(self.trainer.config, minutes=minutes - self.building / 60)
        self.steps = self.trainer.steps
        self.parts = [self.trainer.drafter, *self.trainer.optimizers]

    def step(self, step: int) -> None:
        self.trainer.step(step)

    def pace(self, taken: int, seconds: float) -> None:
        self.trainer.pace(taken, max(seconds - self.building, 1e-3))
        self.steps = self.trainer.steps

    def save(self, folder: Path) -> None:
        self.trainer.drafter.save(folder)


def source_key() -> str:
    """Return a hash of the product's source, so that our trials are run again once it has changed."""
    paths = (path for name in _PRODUCT for path in (_ROOT / name).rglob("*") if path.suffix in (".py", ".yaml", ".cpp"))
    return digest({str(path.relative_to(_ROOT)): file_digest(path) for path in paths})
