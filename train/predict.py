"""Predicts the accept length with the training code, as a check on the one that is really decoded."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from distill import Batch, Document, Sampling, argmax
from distill.drafters import Corpus, Drafter
from distill.objectives.base import TINY, Teacher
from distill.targets import Features, Target

_ANCHORS = 32  # The number of anchors whose logits exist at one time.


def pooled(counts: Sequence[tuple[int, float]]) -> float:
    """Return the accept length pooled over replies, each given as (tokens, rounds)."""
    tokens, rounds = np.sum([(0, 0), *counts], 0)
    return float(tokens / rounds) if rounds else 1.0


class Replay:
    """Predicts rounds by running the target's replies through `unroll`: exactly if greedy, or else in expectation.

    A block drafter can differ in a reply's last round, where the length limit narrows its block.
    """

    def __init__(self, target: Target, sampling: Sampling) -> None:
        self.target = target
        self.sampling = sampling
        self._known: dict[Document, Tensor] = {}

    @torch.no_grad()
    def counts(self, drafter: Drafter, corpus: Corpus, depth: int) -> list[tuple[int, float]]:
        """Return, for each reply, its number of tokens after the first and the expected rounds that emit them."""
        counts = []
        for document in corpus.documents:
            if document.anchors:
                with drafter.runtime.autocast(training=False):
                    chances = self.chances(drafter, document, corpus.features([document]), depth)
                counts.append((len(document.anchors), expected_rounds(chances.tolist())))
        return counts

    @torch.no_grad()
    def chances(self, drafter: Drafter, document: Document, features: Features, depth: int) -> Tensor:
        """Return [anchors, depth]: given that the reply holds a token, the chance that it was an accepted proposal."""
        batch = Batch.pack([document], drafter.runtime.device)
        sampling = self.sampling
        states = drafter.unroll(batch, features.taps, depth).states
        chains, _ = batch.chain(depth)
        draft_index = Teacher(self.target, drafter.vocabulary, sampling).draft_index
        parts = []
        for part, chain in zip(states.split(_ANCHORS), chains.split(_ANCHORS), strict=True):
            logits = drafter.logits(part, batch.tokens[chain])
            labels = draft_index[batch.labels[chain]]
            if sampling.greedy:
                parts.append((argmax(logits) == labels).float())
                continue
            q = sampling.probabilities(logits.flatten(0, 1)).view(logits.shape)
            q = q.gather(2, labels.clamp(min=0)[..., None])[..., 0] * (labels >= 0)
            p = self._target_chances(document, batch, features.final)[chain - len(document.prompt)]
            parts.append((q / p.clamp(min=TINY)).clamp(max=1))
        return torch.cat(parts)

    def _target_chances(self, document: Document, batch: Batch, final: Tensor) -> Tensor:
        """Return [anchors]: the target's probability of the token after each anchor. All drafts share the result."""
        if document not in self._known:
            parts = batch.anchors.split(4 * _ANCHORS)
            chances = (self.sampling.probabilities(self.target.logits(final[rows])) for rows in parts)
            picked = [p.gather(1, batch.labels[rows, None]) for p, rows in zip(chances, parts, strict=True)]
            self._known[document] = torch.cat(picked)[:, 0]
        return self._known[document]


def expected_rounds(chances: Sequence[Sequence[float]]) -> float:
    """Return the expected number of rounds from a reply's first anchor to its end."""
    # A mean over all anchors would flatter the draft: real rounds start where the last one failed.
    count = len(chances)
    rounds = [0.0] * (count + 1)
    for anchor in reversed(range(count)):
        reached = 1.0
        rounds[anchor] = 1.0
        proposed = chances[anchor][: count - anchor - 1]
        for accepted, chance in enumerate([*proposed, 0.0]):
            rounds[anchor] += reached * (1 - chance) * rounds[anchor + accepted + 1]
            reached *= chance
    return rounds[0]
