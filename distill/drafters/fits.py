"""Holds the fits from which a new draft's first weights are written.

Written attention heads compare tokens by their *codes*: whitened embeddings, in which two tokens are nearly orthogonal.
"""

import math
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Document
from distill.drafters.base import Corpus
from distill.drafters.tapped import TappedDrafter
from distill.runtime import sliding_window

# The most positions of the corpus, and rows of the head, that the fits use.
_ROWS = 16384
_HEAD_ROWS = 8192
_SOME_ROWS = 4096  # Enough to tell sizes and main axes.
_UNSEEN = 0.05  # The count of a token of the head that the excerpt lacks.
# Relative to the inputs' mean variance.
RIDGE = 0.01
_HEAD_RIDGE = 0.3
_WIDE_RIDGE = 1.0  # For each channel of the taps per row, since wide taps would fit any few rows.
TINY = 1e-12  # Keeps a fit finite where the corpus is a few equal rows.


@dataclass(frozen=True)
class Excerpt:
    """Holds the first documents of a corpus, and their first rows laid end to end."""

    documents: list[Document]
    tokens: Tensor  # [rows]
    taps: Tensor  # [rows, inputs]: at unit size, as `fc.linear` reads them
    final: Tensor  # [rows, hidden]
    raw_taps: Tensor  # Of the whole documents.

    @classmethod
    def take(cls, draft: TappedDrafter, corpus: Corpus) -> Self:
        rows = accumulate((document.length for document in corpus.documents), initial=0)
        count = next((index for index, before in enumerate(rows) if before >= _ROWS), len(corpus.documents))
        documents = list(corpus.documents[:count])
        tokens = torch.tensor([token for document in documents for token in document.tokens][:_ROWS])
        features = [corpus.features([document]) for document in documents]
        raw_taps, final = (torch.cat(parts) for parts in zip(*features, strict=True))
        taps = draft.norm_taps(raw_taps[:_ROWS].float()) * draft.fc.scale
        taps = F.rms_norm(taps, taps.shape[1:])
        return cls(documents, tokens.to(taps.device), taps=taps, final=final[:_ROWS].float(), raw_taps=raw_taps)

    @property
    def some_taps(self) -> Tensor:
        return self.taps[:: math.ceil(len(self.taps) / _SOME_ROWS)]

    def fit(self, wanted: Tensor, weights: Tensor | None = None) -> Tensor:
        """Return the map [inputs, channels] from the taps that comes closest to `wanted` [rows, channels]."""
        rows, width = self.taps.shape
        ridge = _WIDE_RIDGE * width / rows
        if weights is None:
            return regress(self.taps, wanted, ridge)
        scales = weights.sqrt()[:, None]
        return regress(scales * self.taps, scales * wanted, ridge)

    def slow_channels(self, frequencies: Tensor, attention: Any) -> Tensor:
        """Return the channels of a head that RoPE turns by less than a radian over a document, or its slowest ones."""
        longest = max(sum(segment) for document in self.documents for segment in document.segments)
        length = min(longest, sliding_window(attention) or longest)
        pairs = len(frequencies)
        slow = frequencies.argsort()[: max(2, pairs // 4, int((frequencies * length <= 1).sum()))]
        return torch.cat([slow, slow + pairs])


class Trace(NamedTuple):
    """Holds two ways to the same channels of a token's code, both at about unit size."""

    reader: Tensor  # [channels, hidden], from the token's normed embedding
    fitted: Tensor  # [channels, inputs], from the taps of a row at or after the token


class Codes:
    """Gives tokens their codes, and turns a code into a state in which its token scores highest."""

    def __init__(self, draft: TappedDrafter, seen: Tensor, *, norm: Any, head: Tensor) -> None:
        """Whiten the tokens that were `seen`, as `norm` leaves them. `head` scores the draft's vocabulary."""
        self._embedding = draft.embedding
        self._norm = norm
        some = slice(None, None, math.ceil(len(draft.vocabulary) / _HEAD_ROWS))
        self._scored = draft.vocabulary[some]
        head = head[some] * draft.norm.weight
        self.head = head - head.mean(0)
        counts = torch.bincount(seen, minlength=draft.target_vocab_size).float()
        counts[self._scored] += _UNSEEN
        (self.tokens,) = counts.nonzero(as_tuple=True)
        self.weights = F.normalize(counts[self.tokens].sqrt(), p=1, dim=0)
        self._coder = _whiten(self.embed(self.tokens), self.weights)

    def embed(self, tokens: Tensor) -> Tensor:
        return self._norm(F.embedding(tokens, self._embedding).float())

    def reader(self, channels: int) -> Tensor:
        """Return the map [channels, hidden] from a normed embedding to the first channels of its code."""
        return cycle_rows(self._coder, channels)

    def trace(self, excerpt: Excerpt, *, distance: int, channels: int) -> Trace:
        """Find the channels of a token's code that the taps tell best, `distance` rows after it.

        Taps keep only some directions of an embedding, so arbitrary channels would be half noise.
        """
        tokens = excerpt.tokens.roll(distance)  # That pairs a few rows with another document's, which is only noise.
        weights = torch.bincount(tokens)[tokens].rsqrt()  # It is the rare tokens that must be copied.
        coded = self.embed(tokens) @ self._coder.T
        fitted = excerpt.fit(coded, weights)
        axes = main_axes(weights.sqrt()[:, None] * (excerpt.taps @ fitted), channels)
        fitted = fitted @ axes
        return Trace(axes.T @ self._coder / size_of(coded @ axes), fitted.T / size_of(excerpt.some_taps @ fitted))

    def writer(self, reader: Tensor) -> Tensor:
        """Return the map [hidden, channels] from the code that `reader` gives to a state that adds 1 to its logit."""
        codes = self.embed(self._scored) @ reader.T
        codes -= codes.mean(0)
        output = regress(self.head, codes, _HEAD_RIDGE)
        return output / ((self.head @ output) * codes).sum(1).mean()


def _whiten(embedded: Tensor, weights: Tensor) -> Tensor:
    """Return the map [code, hidden] after which the weighted rows have no common part and about unit variance."""
    common = F.normalize(weights @ embedded, dim=0)  # All tokens share this direction, so it would match any two.
    centre = torch.eye(len(common), device=common.device) - torch.outer(common, common)
    embedded = embedded @ centre
    variances, axes = torch.linalg.eigh(embedded.T * weights @ embedded)
    whiten = axes * (variances + RIDGE * variances.mean()).rsqrt() @ axes.T
    coder = torch.linalg.qr(torch.randn(centre.shape)).Q.to(centre) @ whiten @ centre
    return coder / (weights @ (embedded @ coder.T).square()).mean().sqrt()


def main_axes(rows: Tensor, count: int) -> Tensor:
    """Return an orthonormal basis [width, count] of the directions in which the rows vary most."""
    return mix_axes(torch.linalg.eigh(rows.T @ rows).eigenvectors[:, -count:])


def mix_axes(axes: Tensor) -> Tensor:
    """Return a random basis of the space that eigenvectors span. Unlike their signs and order, rounding spares it."""
    return torch.linalg.qr(axes @ (axes.T @ torch.randn(axes.shape).to(axes))).Q


def cycle_rows(matrix: Tensor, count: int) -> Tensor:
    """Return the first `count` rows, and begin again if there are too few."""
    return matrix[torch.arange(count) % len(matrix)]


def regress(inputs: Tensor, outputs: Tensor, ridge: float = RIDGE) -> Tensor:
    """Return the ridge regression [inputs, outputs] of `outputs` on `inputs`, whose rows are the examples."""
    rows, width = inputs.shape
    is_wide = width > rows  # The same solution then follows from a smaller system.
    gram = inputs @ inputs.T if is_wide else inputs.T @ inputs
    gram.diagonal().add_(ridge * gram.trace() / width + TINY)
    if is_wide:
        return inputs.T @ torch.linalg.solve(gram, outputs)
    return torch.linalg.solve(gram, inputs.T @ outputs)


def size_of(x: Tensor) -> Tensor:
    """Return the root mean square of all values."""
    return (x.square().mean() + TINY).sqrt()
