"""Defines a sample, which is a document with the anchors that a step takes, and joins samples that share a prefix."""

import itertools
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from distill.bundles import Bundle
from distill.documents import Document
from distill.marks import Prompt
from distill.prefixes import find_prefixes

LEAST_PREFIX = 128  # Tokens. Documents are joined for no shorter prefix.
_PASS_TOKENS = 8192
_PASS_ANCHORS = 2048
_LEAST_SHARE = 0.25  # Of a document. A shorter prefix saves less than attending across a bundle costs.
_SLACK = 1.25  # A bundle may always be so much longer than its first document, or no long prefix would be shared.


class Sample(NamedTuple):
    document: Document
    anchors: Sequence[int]

    def whole(self) -> "Sample":
        return Sample(self.document.whole(), self.anchors)

    @property
    def size(self) -> int:
        return self.document.length + len(self.anchors)

    def replies(self) -> list[Sequence[int]]:
        """Return the anchors of each reply that has any."""
        starts = [bisect_left(self.anchors, span.start) for span in self.document.spans]
        return [self.anchors[a:b] for a, b in itertools.pairwise([*starts, len(self.anchors)]) if a < b]


def bundle_samples(samples: Sequence[Sample], *, least: int, tokens: int, anchors: float) -> Iterator[Sample]:
    """Yield the samples, with those that share at least `least` tokens joined, up to `tokens` and `anchors` in each."""
    groups = defaultdict[Prompt, list[Sample]](list)
    for sample, cuts in zip(samples, find_prefixes([each.document.prompt for each in samples]), strict=True):
        worthwhile = [cut for cut in cuts if cut >= max(least, _LEAST_SHARE * sample.document.length)]
        if worthwhile:
            groups[sample.document.prompt[: worthwhile[0]]].append(sample)
        else:
            yield sample
    for prefix, group in groups.items():
        parts: list[list[Sample]] = []
        room = 0.0
        spare = 0.0  # Anchors.
        for sample in group:
            own = sample.document.length - len(prefix) + 1
            if own > room or len(sample.anchors) > spare:
                parts.append([])
                room = max(tokens, _SLACK * sample.document.length) - len(prefix)
                spare = anchors
            parts[-1].append(sample)
            room -= own
            spare -= len(sample.anchors)
        for part in parts:
            yield from _joined(part)


def bundle_documents(documents: Iterable[Document]) -> Iterator[Bundle | Document]:
    """Yield the documents for passes without gradients, with those that share a prefix joined."""
    samples = [Sample(document, document.anchors) for document in documents]
    for sample in bundle_samples(samples, least=LEAST_PREFIX, tokens=_PASS_TOKENS, anchors=_PASS_ANCHORS):
        yield sample.document


def _joined(samples: Sequence[Sample]) -> Sequence[Sample]:
    """Return one sample for all, unless that is no shorter, as with dialogues whose branches it has to repeat."""
    bundle = Bundle.join([sample.document for sample in samples])
    if bundle.length >= sum(sample.document.length for sample in samples):
        return samples
    anchors = [bundle.place(number, anchor) for number, sample in enumerate(samples) for anchor in sample.anchors]
    return [Sample(bundle, anchors)]
