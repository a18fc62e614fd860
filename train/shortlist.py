"""Narrows a training step's logits to the tokens that matter in it, since the head costs as much as a small draft.

A step scores the most frequent tokens and those of its own documents. The teacher is renormalised on the same tokens,
so a draft that equals the target still has no loss. The head is frozen, so no row of it can drift while it is left out.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from distill import Document, tally
from distill.objectives.base import Teacher
from distill.objectives.loss import Narrowed
from distill.run import ranks
from distill.targets.ends import linear_of

BUCKET = 256  # The sizes are multiples of this, so that few kernels are compiled.


class Shortlist:
    """Chooses each step's tokens. All ranks choose the same, so the result does not depend on how a step is shared."""

    def __init__(self, teacher: Teacher, corpus: Sequence[Document], frequent: int) -> None:
        counts = tally(corpus).replies
        vocabulary = teacher.vocabulary
        frequencies = torch.tensor([counts[token] for token in vocabulary.tolist()], device=vocabulary.device)
        self._order = frequencies.argsort(descending=True, stable=True)
        self._teacher = teacher
        self._frequent = frequent

    def rows(self, documents: Iterable[Document]) -> Tensor:
        """Return the ascending rows of the head for a step, given this replica's documents. Every rank must call it."""
        vocabulary = self._teacher.vocabulary
        tokens = vocabulary.new_tensor(list({token for document in documents for token in document.labels}))
        is_wanted = ranks.sum_over_replicas(torch.isin(vocabulary, tokens).float())[self._order] > 0
        is_wanted[: self._frequent] = True
        count = int(is_wanted.sum())
        ranked = self._order[is_wanted.byte().argsort(descending=True, stable=True)]
        return ranked[: count + -count % BUCKET].sort().values

    def narrow(self, head: Tensor, documents: Iterable[Document]) -> Narrowed:
        """Cut the teacher and the draft's frozen `head` [draft vocabulary, hidden] down to a step's `rows`."""
        rows = self.rows(documents)
        teacher = replace(self._teacher, vocabulary=self._teacher.vocabulary[rows])
        runtime = teacher.target.runtime
        layer = linear_of(head[rows].to(runtime.training_dtype))
        return Narrowed(teacher, runtime.linear_forwards(layer).get(layer, layer))
