"""Counts which tokens follow which in the replies, as a start for the parts that read the previous token.

Training would fill such a table slowly, since a step changes only the rows of its own tokens.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Document, Prompt
from distill.drafters.fits import TINY, regress
from distill.drafters.tapped import TappedDrafter

_READ = 1 << 20  # The most tokens of the replies that are counted.
_TOKENS = 4096  # The most frequent tokens get a row and a column of their own.
# Nearly the count that a training reply adds itself. Without it, the table would seem always right, and get all trust.
_DISCOUNT = 0.9
_PRIOR = 20.0  # The weight of the tokens' plain frequencies in each row, as a count.
_UNSEEN = 0.1  # Added to each of those frequencies.
_TRUSTED = 5.0  # The count at which a token's row is half what similar embeddings suggest.
_RIDGE = 0.3
_STRENGTH = 0.4  # The slots' own logits know part of the same.
_SIZE = 0.2  # Of the first factor's values, which sets how fast training moves each factor.


def fit_bigrams(draft: TappedDrafter, documents: Sequence[Document], rank: int) -> tuple[Tensor, Tensor]:
    """Return factors [target vocabulary, r] and [draft vocabulary, r], with r at most `rank`.

    Their product says by how much the first token raises the logit of the second after it.
    """
    size = draft.target_vocab_size
    previous, following = torch.tensor(_read_pairs(documents), device=draft.vocabulary.device).T
    totals = torch.bincount(previous, minlength=size).float()
    shares = F.normalize(torch.bincount(following, minlength=size)[draft.vocabulary] + _UNSEEN, p=1, dim=0)
    rows = totals.argsort(descending=True, stable=True)[: min(_TOKENS, int(totals.count_nonzero()))]
    columns = shares.argsort(descending=True, stable=True)[:_TOKENS]
    counts = totals.new_zeros(len(rows) + 1, len(columns) + 1)
    places = _find(previous, rows, size), _find(following, draft.vocabulary[columns], size)
    counts = counts.index_put_(places, counts.new_ones(()), accumulate=True)[:-1, :-1]
    table = ((counts - _DISCOUNT).clamp(min=0) / (_PRIOR * shares[columns])).log1p()

    weighted = (totals[rows, None].sqrt() * table).cpu()  # The search draws numbers, which must not vary by device.
    axes = torch.svd_lowrank(weighted, q=min(rank, *table.shape), niter=1)[2].to(table)
    own = table @ axes
    trust = (totals / (totals + _TRUSTED))[:, None]
    similar = regress(trust[rows] * _directions(draft.embedding[rows]), own, _RIDGE)
    first = (1 - trust) * torch.cat([_directions(part) @ similar for part in draft.embedding.split(_TOKENS)])
    first[rows] += own
    second = first.new_zeros(len(shares), first.shape[1]).index_copy_(0, columns, axes)
    # A column that hardly matters stays small, or it would learn nothing but noise.
    sizes = (totals @ first.square() / totals.sum() + TINY).sqrt().clamp(min=_SIZE / 100)
    return first * _SIZE / sizes, second * _STRENGTH * sizes / _SIZE


def _read_pairs(documents: Sequence[Document]) -> list[tuple[int, int]]:
    """List the pairs of neighbouring tokens, each once for a prompt, since replies to it repeat its words."""
    found = defaultdict[Prompt, set[tuple[int, int]]](set)
    read = 0
    for document in documents:
        tokens = document.tokens
        labels = document.labels
        found[document.prompt].update((tokens[anchor], labels[anchor]) for anchor in document.anchors)
        read += len(document.anchors)
        if read >= _READ:
            break
    return [pair for pairs in found.values() for pair in pairs]


def _find(tokens: Tensor, chosen: Tensor, size: int) -> Tensor:
    """Return each token's place among the `chosen` ones, or the place after the last."""
    places = chosen.new_full((size,), len(chosen))
    return places.index_copy_(0, chosen, torch.arange(len(chosen), device=chosen.device))[tokens]


def _directions(embedded: Tensor) -> Tensor:
    return F.normalize(embedded.float(), dim=1)
