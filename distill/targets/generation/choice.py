"""Draws a token for each of many rows: the one that `draw` gives, with few passes over the vocabulary."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from distill.sampling import Sampling, best_tokens, draw

_BLOCK = 128  # Tokens whose weights are summed before any is searched.
_NUCLEUS = 128  # Top-p seldom keeps more tokens.
_CACHED_LOGITS = 1 << 17  # So many stay in a core's own cache from one operation to the next.
_BELOW_ONE = 1 - 1e-15


def sample_rows(sampling: Sampling, logits: Tensor, uniforms: Tensor) -> list[int]:
    """Draw a token from each row of logits [rows, vocabulary], using uniforms [rows] in [0, 1)."""
    ids = sampling.candidates(logits)
    if ids is not None:
        return _take(ids, draw(sampling.probabilities(logits.gather(1, ids)), uniforms)).tolist()
    if sampling.top_k or logits.shape[1] < 2 * _NUCLEUS:
        return draw(sampling.probabilities(logits), uniforms).tolist()
    if sampling.top_p == 1:
        return _draw_by_blocks(sampling, logits, uniforms).tolist()
    chosen = _draw_from_nucleus(sampling, logits, uniforms)
    tokens = chosen.tolist()
    if wide := [row for row, token in enumerate(tokens) if token < 0]:
        chosen[wide] = draw(_in_pieces(sampling.probabilities, logits[wide]), uniforms[wide])
        return chosen.tolist()
    return tokens


def _draw_by_blocks(sampling: Sampling, logits: Tensor, uniforms: Tensor) -> Tensor:
    """Find a block of tokens by the blocks' sums, and then a token in it. A running sum over all is far slower."""
    size = math.gcd(logits.shape[1], _BLOCK)
    sums = _in_pieces(lambda rows: sampling.probabilities(rows).unflatten(1, (-1, size)).sum(-1), logits).double()
    ends = sums.cumsum(-1)
    points = uniforms[:, None] * ends[:, -1:]
    block = torch.searchsorted(ends, points, right=True)
    within = 1 - (ends.gather(1, block) - points) / sums.gather(1, block)
    ids = block * size + torch.arange(size, device=logits.device)
    return _take(ids, draw(sampling.probabilities(logits.gather(1, ids)), within[:, 0].clamp(0, _BELOW_ONE)))


def _draw_from_nucleus(sampling: Sampling, logits: Tensor, uniforms: Tensor) -> Tensor:
    """Apply top-p to the best few tokens, and draw. Give -1 for a row whose nucleus reaches beyond them."""
    ids = best_tokens(logits, _NUCLEUS)
    chances = _in_pieces(lambda logits, ids: (logits / sampling.temperature).softmax(-1).gather(1, ids), logits, ids)
    ascending, order = chances.sort(stable=True)  # Of ties at the cut, the last stay.
    better = ascending.sum(-1, keepdim=True) - ascending.cumsum(-1)
    kept = torch.zeros_like(chances).scatter_(1, order, ascending.masked_fill(better >= sampling.top_p, 0))
    # Tokens that were left out may tie with the least of these.
    covered = ascending.masked_fill(ascending == ascending[:, :1], 0).sum(-1)
    return _take(ids, draw(kept, uniforms)).masked_fill(covered < sampling.top_p, -1)


def _take(ids: Tensor, places: Tensor) -> Tensor:
    return ids.gather(1, places[:, None])[:, 0]


def _in_pieces(function: Callable[..., Tensor], logits: Tensor, *others: Tensor) -> Tensor:
    """Apply a function to the rows of logits and of any other tensors. A CPU takes a few rows at a time."""
    if not logits.is_cpu:
        return function(logits, *others)
    rows = max(1, _CACHED_LOGITS // logits.shape[1]) * torch.get_num_threads()
    return torch.cat([*map(function, *(each.split(rows) for each in (logits, *others)))])
