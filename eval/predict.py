"""The accept length that the training code predicts, to be held against the one really decoded."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill.batch import Batch, Document
from distill.drafters.base import Corpus, Drafter
from distill.objectives.base import TINY, Teacher
from distill.sampling import argmax
from distill.target import Features

_ANCHORS = 32  # Whose logits exist at one time.


@torch.no_grad()
def predicted_accept_length(drafter: Drafter, teacher: Teacher, corpus: Corpus, depth: int) -> float:
    """Replay the target's replies through `unroll`. Exact when greedy, and the expectation when sampling.

    A block drafter can differ in a reply's last round, where the length limit narrows its block.
    """
    tokens, rounds = 0, 0.0
    for document in corpus.documents:
        if document.anchors:
            with drafter.runtime.autocast():
                chances = _chances(drafter, teacher, document, corpus.features([document]), depth)
            tokens += len(document.anchors)
            rounds += expected_rounds(chances.tolist())
    return tokens / rounds if rounds else 1.0


def _chances(drafter: Drafter, teacher: Teacher, document: Document, features: Features, depth: int) -> Tensor:
    """[anchors, depth]: given that the reply holds a token, the chance that it came as an accepted proposal."""
    batch, sampling = Batch.pack([document], drafter.runtime.device), teacher.sampling
    states, (chains, _) = drafter.unroll(batch, features.taps, depth).states, batch.chain(depth)
    parts = []
    for part, chain in zip(states.split(_ANCHORS), chains.split(_ANCHORS), strict=True):
        logits, labels = drafter.logits(part, batch.tokens[chain]), teacher.draft_index[batch.labels[chain]]
        if sampling.greedy:
            parts.append((argmax(logits) == labels).float())
            continue
        positions, rows = chain.unique(return_inverse=True)
        index = labels.clamp(min=0)
        q = sampling.probabilities(logits.flatten(0, 1)).view(logits.shape).gather(2, index[..., None])[..., 0]
        p = teacher.mass(features.final[positions])[rows, index]
        parts.append((q / p.clamp(min=TINY)).clamp(max=1) * (labels >= 0))
    return torch.cat(parts)


def expected_rounds(chances: Sequence[Sequence[float]]) -> float:
    """Rounds to the end of a reply from its first anchor.

    Averaging over all anchors instead would flatter the draft: real rounds start where the last one failed.
    """
    count = len(chances)
    rounds = [0.0] * (count + 1)
    for anchor in reversed(range(count)):
        reached, rounds[anchor] = 1.0, 1.0
        proposed = chances[anchor][: count - anchor - 1]
        for accepted, chance in enumerate([*proposed, 0.0]):
            rounds[anchor] += reached * (1 - chance) * rounds[anchor + accepted + 1]
            reached *= chance
    return rounds[0]
