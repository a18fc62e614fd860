"""Defines what the benchmark asks of a draft in training, and takes a peer's steps with the peer's own parts."""

import math
import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from bench.peers.trials import DEPTH, Trial
from distill import Document
from distill.drafters import Corpus
from distill.drafters.vocab import choose_vocabulary, vocabulary_maps
from distill.targets import Ends


@dataclass(frozen=True)
class Terms:
    """Holds what our derived recipe chose for EAGLE-3, and so every peer gets too."""

    taps: tuple[int, ...]
    vocab_size: int
    layer: dict[str, Any]  # As from `Recipe.layer_settings`.


class Learner(ABC):
    """Trains one draft, a step at a time."""

    steps: int
    parts: Sequence[Any]  # All that a paused run needs again. Each has `state_dict` and `load_state_dict`.

    @abstractmethod
    def step(self, step: int) -> None: ...

    @abstractmethod
    def save(self, folder: Path) -> None:
        """Write the draft as its trainer would for an engine."""

    def pace(self, taken: int, seconds: float) -> None:  # noqa: B027
        """Plan the steps anew, where the trial gives a time. `seconds` includes the building."""

    def own_accuracy(self, documents: Sequence[Document], corpus: Corpus) -> float | None:
        """Return the share of right first tokens as a peer's own code counts it, which checks our replay."""
        return None


class PeerLearner(Learner):
    """Replaces a peer's training loop, which needs a GPU. The model, the loss and the optimiser are the peer's."""

    def __init__(self, trial: Trial, terms: Terms, *, target: Ends, corpus: Corpus, seed: int) -> None:
        self.trial = trial
        self.terms = terms
        self.target = target
        self.corpus = corpus
        self.seed = seed
        self.dtype = target.runtime.training_dtype
        self.steps = trial.steps or math.ceil(len(corpus.documents) / trial.batch_size)
        vocabulary = choose_vocabulary(corpus.documents, terms.vocab_size, target.vocab_size)
        self.maps = vocabulary_maps(vocabulary, target.vocab_size)
        self.mask_token = min(target.stop_tokens)  # Both peers fall back on such a token.
        self.block_size = DEPTH  # In DSpark, the anchor's slot predicts too.
        self.layer = terms.layer | {
            "num_hidden_layers": 1,
            "vocab_size": target.vocab_size,
            "initializer_range": target.config.initializer_range,
        }
        torch.manual_seed(seed)
        self.build()

    @abstractmethod
    def build(self) -> None:
        """Build the draft and its optimisers, and set `parts`."""

    @abstractmethod
    def forward(self, document: Document, taps: Tensor, final: Tensor) -> tuple[Tensor, Tensor]:
        """Return a document's mean loss, and the share of its anchors at which the first draft token is right."""

    @abstractmethod
    def update(self) -> None:
        """Clip the gradients, step the optimisers and their schedules, and clear the gradients."""

    def batch(self, step: int) -> list[Document]:
        """Return a step's documents. Each epoch has all of them once, in an order of its own."""
        documents = list(self.corpus.documents)
        size = self.trial.batch_size
        epoch, place = divmod(step, math.ceil(len(documents) / size))
        random.Random(f"{self.seed} {epoch}").shuffle(documents)
        return documents[place * size : (place + 1) * size]

    def step(self, step: int) -> None:
        """Take a pass for each document. Without FlexAttention, a pack would pay for the square of its length."""
        torch.manual_seed(self.seed + step)
        documents = self.batch(step)
        anchors = sum(len(document.anchors) for document in documents)
        for document in documents:
            loss, _ = self._forward(document, self.corpus)
            (loss * len(document.anchors) / anchors).backward()
        self.update()

    @torch.no_grad()
    def own_accuracy(self, documents: Sequence[Document], corpus: Corpus) -> float:
        right = sum(float(self._forward(document, corpus)[1]) * len(document.anchors) for document in documents)
        return right / sum(len(document.anchors) for document in documents)

    def _forward(self, document: Document, corpus: Corpus) -> tuple[Tensor, Tensor]:
        taps, final = corpus.features([document])
        return self.forward(document, taps.to(self.dtype), final.to(self.dtype))


def reply_mask(document: Document) -> Tensor:
    """Return [tokens]: which of a document's tokens belong to the reply."""
    return torch.arange(document.length) >= len(document.prompt)
