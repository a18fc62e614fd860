"""Sorts the tokens at which a draft's rounds end into kinds, and counts what mending each kind would bring."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from distill import Document, strip_marks
from distill.data import Template
from eval.replay import Replay
from eval.stats import pooled_accept_length

KINDS = ("vocabulary", "near_tie", "copy", "digits", "code", "reasoning", "other")  # A miss is of the first that fits.
_NEAR = math.log(2)  # The target finds the draft's token at least half as likely as its own.
_COPIED = 3  # Tokens, ending with the missed one, that the context already holds in a row.
_EXAMPLES = 3
_CONTEXT = 12  # Tokens before an example.


@dataclass(frozen=True)
class Misses:
    """Describes the misses of one kind."""

    kind: str
    share: float  # Of all misses.
    accept_length: float  # If the draft never missed such a token.
    examples: list[dict[str, str]]  # The commonest pairs of the `draft`'s token and the `target`'s, in a `context`.


class MissedReplies:
    """Holds a draft's replays, which were made with the target, and the kind of miss that each prediction could be."""

    def __init__(
        self, replays: Sequence[Replay], weights: Sequence[float], *, vocabulary: Container[int], template: Template
    ) -> None:
        self._tokenizer = template.tokenizer
        self._replies = [
            (each, weight, _find_kinds(each, _token_kinds(each.document, vocabulary, template)))
            for each, weight in zip(replays, weights, strict=True)
        ]

    def misses(self) -> list[Misses]:
        """Return the kinds that ended any round, the commonest first."""
        pairs = defaultdict[str, defaultdict[tuple[int, int], float]](lambda: defaultdict(float))
        contexts = dict[tuple[str, tuple[int, int]], Sequence[int]]()
        for each, weight, kinds in self._replies:
            text = strip_marks(each.document.prompt + each.document.reply)
            for one in (one for one in each.rounds(kinds.shape[1]) if one.emitted <= one.proposed):
                kind = KINDS[kinds[one.anchor, one.emitted - 1]]
                place = len(each.document.prompt) + one.anchor + one.emitted
                pair = each.guesses[one.anchor][one.emitted - 1], text[place]
                pairs[kind][pair] += weight * one.chance
                contexts.setdefault((kind, pair), text[max(0, place - _CONTEXT) : place])
        total = sum(sum(counts.values()) for counts in pairs.values())
        found = []
        for kind, counts in pairs.items():
            examples = [self._example(contexts[kind, pair], pair) for pair, _ in Counter(counts).most_common(_EXAMPLES)]
            found.append(Misses(kind, sum(counts.values()) / total, self._mended([kind]), examples=examples))
        return sorted(found, key=lambda each: -each.share)

    def ceiling(self) -> float:
        """Return the accept length with every kind mended but the near ties, which the target itself hardly decides."""
        return self._mended([kind for kind in KINDS if kind != "near_tie"])

    def _mended(self, mended: Sequence[str]) -> float:
        counts = []
        for each, weight, kinds in self._replies:
            chances = np.where(np.isin(kinds, list(map(KINDS.index, mended))), 1.0, each.chances)
            tokens, rounds = replace(each, chances=chances.tolist()).count(kinds.shape[1])
            counts.append((weight * tokens, weight * rounds))
        return pooled_accept_length(counts)

    def _example(self, context: Sequence[int], pair: tuple[int, int]) -> dict[str, str]:
        before = self._tokenizer.decode(context)
        # Alone, a token may be decoded without its leading space.
        draft, target = (
            self._tokenizer.decode([*context, token]).removeprefix(before.rstrip("\ufffd")) for token in pair
        )
        return {"context": before, "draft": draft, "target": target}


def _find_kinds(replay: Replay, by_token: np.ndarray) -> np.ndarray:
    """Return [anchors, depth]: the index in `KINDS` of a miss at each prediction."""
    gaps = np.array(replay.gaps)
    anchors, depth = gaps.shape
    kinds = by_token[np.minimum(np.add.outer(np.arange(anchors), np.arange(depth)) + 1, anchors)]
    return np.where(gaps < _NEAR, np.minimum(kinds, KINDS.index("near_tie")), kinds)


def _token_kinds(document: Document, vocabulary: Container[int], template: Template) -> np.ndarray:
    """Return for each token of the reply the first of the `KINDS` that fits it, whatever the draft proposed."""
    tokenizer: Any = template.tokenizer
    prompt = strip_marks(document.prompt)
    texts = tokenizer.batch_decode([[token] for token in document.reply])
    opening, close = (tag.strip() for tag in template.tags or ("<think>", "</think>"))
    is_open = tokenizer.decode(prompt[-_CONTEXT:]).rstrip().endswith(opening)
    fits = {
        "vocabulary": [token not in vocabulary for token in document.reply],
        "copy": _find_copies([*prompt, *document.reply])[len(prompt) :],
        "digits": [any(map(str.isdigit, text)) for text in texts],
        "code": _find_between(texts, "```", "```"),
        "reasoning": _find_between([opening if is_open else "", *texts], opening, close)[1:],
    }
    return np.select(list(map(np.array, fits.values())), list(map(KINDS.index, fits)), KINDS.index("other"))


def _find_copies(tokens: Sequence[int]) -> list[bool]:
    first = dict[tuple[int, ...], int]()
    return [
        first.setdefault(tuple(tokens[max(0, end - _COPIED) : end]), end) < end for end in range(1, len(tokens) + 1)
    ]


def _find_between(texts: Sequence[str], opening: str, close: str) -> np.ndarray:
    """Return for each piece of a text whether it begins after an `opening` that is not closed before it."""
    starts = np.cumsum([0, *map(len, texts)])[:-1]
    is_inside = np.zeros(len(texts), bool)
    for match in re.finditer(rf"(?s){re.escape(opening)}(.*?(?:{re.escape(close)}|\Z))", "".join(texts)):
        is_inside |= (match.start(1) <= starts) & (starts < match.end(1))
    return is_inside
