"""Counts a draft's rounds without decoding, by unrolling it along replies that the target has written."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from distill import Batch, Document, Sampling, argmax, strip_marks
from distill.bundles import Bundle
from distill.drafters import Drafter
from distill.drafters.loading import locate
from distill.objectives.base import TINY
from distill.samples import bundle_documents
from distill.targets import Ends, Features
from distill.targets.grammars import forbid

_ANCHORS = 32  # The number of anchors whose logits exist at one time.
_CANDIDATES = 10  # llama.cpp takes a token's probability among this many.
_GREEDY = Sampling()


class Round(NamedTuple):
    """Describes one round of a reply."""

    proposed: int
    emitted: int
    is_cut: bool = False  # The draft computed one more token, and dropped it.
    chance: float = 1.0  # That decoding takes this round. It is below 1 only if the draft's tokens are drawn.


@dataclass(frozen=True)
class Replay:
    """Holds how a draft fares from each anchor of one reply.

    Past a miss, the confidences are those along the true text, so the length of a cut chain is an estimate. A block
    drafter's last round can differ from decoding's, where the length limit narrows its block.
    """

    document: Document
    chances: list[list[float]]  # [anchors, depth]: that the reply's token at this place was an accepted proposal
    confidences: list[list[float]]  # [anchors, depth]: by which an engine cuts a chain

    def rounds(self, depth: int, *, min_confidence: float = 0.0, lookup: int = 0) -> Iterator[Round]:
        """Yield every round that decoding can take, in the reply's order.

        A chain ends before a token with less than `min_confidence`. Where the last `lookup` tokens have occurred
        before, prompt lookup proposes in the draft's place. Both are llama.cpp's rules.
        """
        text = strip_marks(self.document.prompt + self.document.reply)
        anchors = len(self.chances)
        # A mean over all anchors would flatter the draft: real rounds start where the last one failed.
        starts = [1.0] + [0.0] * anchors  # The chance that a round starts at each anchor.
        for anchor in range(anchors):
            reached = starts[anchor]
            if not reached:
                continue
            room = min(depth, anchors - anchor - 1)
            known = len(self.document.prompt) + anchor + 1
            copied = _look_up(text[:known], lookup, depth)[:room] if lookup else ()
            if copied:
                chances = [float(token == true) for token, true in zip(copied, text[known:], strict=False)]
            else:
                is_sure = [each >= min_confidence for each in self.confidences[anchor][:room]]
                chances = self.chances[anchor][: [*is_sure, False].index(False)]
            is_cut = not copied and len(chances) < room
            for emitted, chance in enumerate([*chances, 0.0], 1):
                ends_here = reached * (1 - chance)
                if ends_here:
                    starts[anchor + emitted] += ends_here
                    yield Round(len(chances), emitted, is_cut, chance=ends_here)
                reached *= chance

    def count(self, depth: int) -> tuple[int, float]:
        """Return the reply's tokens after the first, and the expected number of rounds that emit them."""
        return len(self.chances), sum(each.chance for each in self.rounds(depth))


def _look_up(text: Sequence[int], match: int, depth: int) -> Sequence[int]:
    """Return what followed the last `match` tokens when they last occurred, by the rule of llama.cpp's ngram-simple."""
    for place in range(len(text) - match - 2, 0, -1):
        if text[place : place + match] == text[-match:]:
            copied = text[place + match : -1][: max(depth, match)]
            return copied if len(copied) >= match else ()
    return ()


class Predictions(NamedTuple):
    """Holds what a draft predicts from a few consecutive anchors."""

    logits: Tensor  # [anchors, depth, draft vocabulary]
    labels: Tensor  # [anchors, depth]: the true tokens, as target ids
    rows: Tensor  # [anchors, depth]: the target's states that predict those tokens
    confidence: Tensor | None  # [anchors, depth]: the logit of the draft's own estimate of acceptance


@torch.no_grad()
def unroll_along(draft: Drafter, document: Document, taps: Tensor, depth: int) -> Iterator[Predictions]:
    """Unroll a draft from every anchor of a document. It yields a few anchors at a time, since logits are large."""
    batch = Batch.pack([document], draft.runtime.device)
    chains, _ = batch.chain(depth)
    with draft.runtime.autocast(training=False):
        unroll = draft.unroll(batch, taps, depth)
    for first in range(0, len(chains), _ANCHORS):
        part = slice(first, first + _ANCHORS)
        rows = chains[part]
        with draft.runtime.autocast(training=False):
            logits = draft.logits(unroll.states[part], batch.tokens[rows])
        confidence = None if unroll.confidence is None else unroll.confidence[part]
        yield Predictions(logits, batch.labels[rows], rows, confidence=confidence)


@torch.no_grad()
def replay(
    draft: Drafter,
    documents: Iterable[Document],
    features: Callable[[Sequence[Document]], Features],
    depth: int,
    *,
    sampling: Sampling = _GREEDY,
    target: Ends | None = None,
) -> list[Replay]:
    """Replay a trainable draft along each reply that has a round. Replies that share a prefix are unrolled together.

    By default the draft proposes its likeliest tokens, and the counts are exact. With `sampling` it draws them, and the
    counts hold in expectation. That needs the `target`.
    """
    documents = [document for document in documents if document.anchors]
    replays = {}
    for document in bundle_documents(documents) if draft.replays_bundles else documents:
        taps, final = features([document])
        if not sampling.greedy:
            assert target, "whether a drawn token is accepted depends on the target's probability"
            with draft.runtime.autocast(training=False):
                p = _target_probabilities(document, final, target, sampling=sampling)
        chances = []
        confidences = []
        for part in unroll_along(draft, document, taps, depth=depth):
            if sampling.greedy:
                accepted = (draft.vocabulary[argmax(part.logits)] == part.labels).float()
            else:
                q = _draft_probabilities(draft, part, sampling)
                accepted = (q / p[part.rows].clamp(min=TINY)).clamp(max=1)
            chances += accepted.tolist()
            confidences += _confidences(part).tolist()
        end = 0
        for member in document.members if isinstance(document, Bundle) else [document]:
            own = slice(end, end + len(member.anchors))
            replays[member] = Replay(member, chances[own], confidences[own])
            end = own.stop
    return [replays[document] for document in documents]


def load_for_replay(name: str, ends: Ends) -> Drafter:
    """Load a saved draft so that it can be unrolled, which one that is prepared for decoding cannot."""
    family, pretrained = locate(name)
    return family.load(pretrained, ends).eval()


def _target_probabilities(document: Document, final: Tensor, target: Ends, sampling: Sampling) -> Tensor:
    """Return [tokens]: the target's probability of the token after each anchor, and 0 in the prompt."""
    batch = target.pack([document], final.device)
    picked = torch.zeros(len(final), device=final.device)
    for rows in batch.anchors.split(4 * _ANCHORS):
        logits = target.logits(final[rows])
        masks = batch.masks_at(rows)
        probabilities = sampling.probabilities(logits if masks is None else forbid(logits, masks))
        picked[rows] = probabilities.gather(1, batch.labels[rows, None])[:, 0]
    return picked


def _draft_probabilities(draft: Drafter, part: Predictions, sampling: Sampling) -> Tensor:
    """Return [anchors, depth]: the draft's probability of each true token, which is 0 outside its vocabulary."""
    probabilities = sampling.probabilities(part.logits.flatten(0, 1)).view(part.logits.shape)
    places = torch.searchsorted(draft.vocabulary, part.labels).clamp(max=len(draft.vocabulary) - 1)
    picked = probabilities.gather(2, places[..., None])[..., 0]
    return picked.where(draft.vocabulary[places] == part.labels, 0)


def _confidences(part: Predictions) -> Tensor:
    """Return [anchors, depth]: the draft's own estimate of acceptance, or else its likeliest token's probability."""
    if part.confidence is not None:
        return part.confidence.sigmoid()
    best = part.logits.float().topk(min(_CANDIDATES, part.logits.shape[-1]))
    return best.values.softmax(-1)[..., 0]
