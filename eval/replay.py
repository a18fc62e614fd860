"""Counts a draft's rounds without decoding, by unrolling it along replies that the target has written."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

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
    anchor: int = 0  # The place in the reply of the token that it starts from.


@dataclass(frozen=True)
class Replay:
    """Holds how a draft fares from each anchor of one reply.

    Past a miss, the confidences are those along the true text, so the length of a cut chain is an estimate. A block
    drafter's last round can differ from decoding's, where the length limit narrows its block.
    """

    document: Document
    chances: list[list[float]]  # [anchors, depth]: that the reply's token at this place was an accepted proposal
    confidences: list[list[float]]  # [anchors, depth]: by which an engine cuts a chain
    # Only a replay that has the target knows these two.
    guesses: list[list[int]] = field(default_factory=list)  # [anchors, depth]: the draft's likeliest wrong token
    gaps: list[list[float]] = field(default_factory=list)  # The target's logit of the reply's token, less the guess's.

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
                    yield Round(len(chances), emitted, is_cut, chance=ends_here, anchor=anchor)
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
    assert target or sampling.greedy, "whether a drawn token is accepted depends on the target's probability"
    documents = [document for document in documents if document.anchors]
    replays = {}
    for document in bundle_documents(documents) if draft.replays_bundles else documents:
        taps, final = features([document])
        batch = target and target.pack([document], final.device)
        columns = defaultdict[str, list[Any]](list)
        for part in unroll_along(draft, document, taps, depth=depth):
            found = {"chances": (draft.vocabulary[argmax(part.logits)] == part.labels).float()}
            if target and batch:
                with draft.runtime.autocast(training=False):
                    found |= _against_target(
                        draft, part, _target_logits(target, batch, final, rows=part.rows), sampling
                    )
            for name, values in (found | {"confidences": _confidences(part)}).items():
                columns[name] += values.tolist()
        end = 0
        for member in members_of(document):
            own = slice(end, end + len(member.anchors))
            replays[member] = Replay(member, **{name: values[own] for name, values in columns.items()})
            end = own.stop
    return [replays[document] for document in documents]


def members_of(document: Document) -> Sequence[Document]:
    return document.members if isinstance(document, Bundle) else [document]


def load_for_replay(name: str, ends: Ends) -> Drafter:
    """Load a saved draft so that it can be unrolled, which one that is prepared for decoding cannot."""
    family, pretrained = locate(name)
    return family.load(pretrained, ends).eval()


def _target_logits(target: Ends, batch: Batch, final: Tensor, *, rows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the target's logits [distinct rows, vocabulary] under any grammar, and the place of each of `rows`."""
    distinct, places = rows.unique(return_inverse=True)
    logits = target.logits(final[distinct])
    masks = batch.masks_at(distinct)
    return logits if masks is None else forbid(logits, masks), places


def _against_target(
    draft: Drafter, part: Predictions, theirs: tuple[Tensor, Tensor], sampling: Sampling
) -> dict[str, Tensor]:
    """Return the columns of a `Replay` that depend on the target's logits."""
    logits, places = theirs
    first, second = draft.vocabulary[part.logits.topk(2).indices].unbind(-1)
    guesses = second.where(first == part.labels, first)
    found = {"guesses": guesses, "gaps": logits[places, part.labels].float() - logits[places, guesses].float()}
    if sampling.greedy:
        return found
    p = sampling.probabilities(logits)[places, part.labels]
    return found | {"chances": (_draft_probabilities(draft, part, sampling) / p.clamp(min=TINY)).clamp(max=1)}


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
