"""Checks, before training, that logged or fetched replies are like the target's own, by its logits on a sample."""

from collections.abc import Iterator
from statistics import fmean
from typing import NamedTuple

import numpy as np

from distill import Document, Finding, Sampling
from distill.drafters import Corpus
from distill.targets import Ends
from eval.likelihood import BLIND, Scores, score
from eval.outputs import NOT_NUMBERS

_REPLIES = 64
_TOKENS = 256
TOLERATED_SHARE = 0.1
_OTHER_AUTHOR = 0.3  # Nats per token.


class ReplyCheck(NamedTuple):
    findings: list[Finding]
    nonsense: float = 0.0  # The share of the replies of which the target is sure that they are.


def check_replies(target: Ends, corpus: Corpus, sampling: Sampling, source: str) -> ReplyCheck:
    """Score a sample of the replies, which came from `replies.source`."""
    scores = list(_scores(target, corpus, Sampling(max(1.0, sampling.temperature))))
    whole = Scores.concatenate(scores)
    if not np.isfinite(whole.shortfall).all():
        text = "The target's logits are not numbers on some training prompts. Check its weights and runtime.precision."
        return ReplyCheck([Finding(NOT_NUMBERS, text, blocks=True)], nonsense=1.0)
    fix = "Check server.url and server.model" if source == "server" else "Check the data's field of replies"
    fix += ", or let the target write the replies with replies.source=target."
    if fmean(each.is_blind for each in scores) > TOLERATED_SHARE or whole.is_near_chance(BLIND):
        fault = "By the target's logits, many of the replies that the draft is to learn are little better than random."
        finding = Finding("nonsense_replies", f"{fault} {fix}", blocks=True)
        return ReplyCheck([finding], nonsense=fmean(each.is_nonsense for each in scores))
    if whole.exceeds(_OTHER_AUTHOR):
        likely = f"{whole.shortfall.mean():.1f} nats a token less likely than its own"
        fault = f"The target finds the replies {likely}, so it did not write them, and the draft will accept less."
        return ReplyCheck([Finding("foreign_replies", f"{fault} {fix}")])
    return ReplyCheck([])


def _scores(target: Ends, corpus: Corpus, sampling: Sampling) -> Iterator[Scores]:
    documents = corpus.documents
    for index in np.unique(np.linspace(0, len(documents) - 1, _REPLIES, dtype=int)).tolist():
        turn: Document = [*documents[index].turns()][-1]
        states = corpus.features([turn]).final[len(turn.prompt) - 1 :]
        yield score(target, states[:_TOKENS], turn, sampling=sampling)
