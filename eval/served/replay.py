"""Counts the rounds that an engine's settings would take, by replaying a draft along the target's own replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from distill import Batch, Document
from distill.drafters.loading import locate
from distill.engines.launcher import Speculation
from distill.targets import Target
from eval.costs import corpus_of

_CANDIDATES = 10  # llama.cpp takes a token's probability among this many.
_ANCHORS = 32  # The number of anchors whose logits exist at one time.


class Round(NamedTuple):
    proposed: int
    emitted: int
    is_cut: bool = False  # The draft computed one more token, and dropped it.


@dataclass(frozen=True)
class Replay:
    """Holds what a draft that proposes its likeliest tokens predicts from each anchor of one reply.

    Past a miss, the confidences are those along the true text, so the length of a cut chain is an estimate.
    """

    document: Document
    hits: list[list[bool]]  # [anchors, depth]
    confidences: list[list[float]]

    def rounds(self, speculation: Speculation) -> Iterator[Round]:
        text = self.document.prompt + self.document.reply
        start = len(self.document.prompt)
        anchor = 0
        while anchor < len(self.hits):
            depth = min(speculation.depth, len(self.hits) - anchor - 1)
            if copied := _looked_up(text[: start + anchor + 1], speculation.lookup, speculation.depth)[:depth]:
                hits = [token == true for token, true in zip(copied, text[start + anchor + 1 :], strict=False)]
            else:
                sure = [value >= speculation.min_confidence for value in self.confidences[anchor][:depth]]
                hits = self.hits[anchor][: _leading(sure)]
            yield Round(len(hits), emitted := _leading(hits) + 1, not copied and len(hits) < depth)
            anchor += emitted


def _leading(flags: Sequence[bool]) -> int:
    return [*flags, False].index(False)


def _looked_up(text: Sequence[int], match: int, depth: int) -> Sequence[int]:
    """Return what followed the last `match` tokens when they last occurred, by the rule of llama.cpp's ngram-simple."""
    places = range(len(text) - match - 2, 0, -1) if match else ()
    found = next((place for place in places if text[place : place + match] == text[-match:]), None)
    copied = () if found is None else text[found + match : -1][: max(depth, match)]
    return copied if len(copied) >= match else ()


@torch.no_grad()
def replay(target: Target, name: str, documents: Sequence[Document], depth: int) -> list[Replay]:
    """Unroll the saved draft `name` from every anchor of these replies."""
    family, pretrained = locate(name)
    draft = family.load(pretrained, target).eval()
    replays = []
    for document in (document for document in documents if document.anchors):
        batch = Batch.pack([document], target.runtime.device)
        hits = []
        confidences = []
        taps = corpus_of(target, [document], draft.feature_layers).features([document]).taps
        with target.runtime.autocast(training=False):
            unroll = draft.unroll(batch, taps, depth)
            chains, _ = batch.chain(depth)
            for part, chain in zip(unroll.states.split(_ANCHORS), chains.split(_ANCHORS), strict=True):
                best = draft.logits(part, batch.tokens[chain]).float().topk(min(_CANDIDATES, len(draft.vocabulary)))
                hits += (draft.vocabulary[best.indices[..., 0]] == batch.labels[chain]).tolist()
                confidences += best.values.softmax(-1)[..., 0].tolist()
        if unroll.confidence is not None:  # The engine then cuts by the draft's own estimate.
            confidences = unroll.confidence.sigmoid().tolist()
        replays.append(Replay(document, hits, confidences))
    return replays
