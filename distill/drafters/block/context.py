"""Fits a new block draft's `fc`, so that each row of the context holds what the written heads look for."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.drafters.block.model import Block
from distill.drafters.fits import Codes, Excerpt, main_axes, size_of

_CONSTANT = 0.25  # The length of the part that all rows share, relative to a row's.
_AHEAD = (1.0, 0.7, 0.5)  # The weights of the target's next states.


class CodeReaders(NamedTuple):
    """Holds two maps [channels, hidden] to the same channels of a token's code."""

    embedding: Tensor
    context: Tensor


@dataclass(frozen=True)
class ContextParts:
    """Holds normed rows of the context, and the maps that read their parts at about unit size."""

    rows: Tensor
    codes: list[CodeReaders]  # Of the row's own token, and then of those before it.
    ahead: Tensor  # [channels, hidden]: what the row says about the target's next states


def fit_context(
    draft: Block, excerpt: Excerpt, codes: Codes, *, traced: Sequence[int], ahead: int, avoided: Tensor
) -> ContextParts:
    """Write the parts into `fc`, whose other directions stay random. The maps `avoided` [n, hidden] then read 0.

    `traced` gives the channels for the code of each token back from the row's own. Parts shrink if room is short.
    """
    fc = draft.fc.linear.weight
    room = len(fc) - len(avoided) - 1
    share = min(1.0, room / (ahead + sum(traced) + len(traced) + 1))
    *traced, ahead = (max(1, int(share * channels)) for channels in (*traced, ahead))
    traces = [codes.trace(excerpt, distance=distance, channels=channels) for distance, channels in enumerate(traced)]
    final = (excerpt.final - excerpt.final.mean(0)) / draft.norm.weight
    coming: Any = sum(weight * final.roll(-distance, 0) for distance, weight in enumerate(_AHEAD, 1))
    constant, states = excerpt.fit(F.pad(coming, (1, 0), value=1.0)).tensor_split([1], 1)
    taps = excerpt.some_taps
    states = states @ main_axes(taps @ states, ahead)
    parts = [
        constant.T * _CONSTANT * math.sqrt(len(fc)) / size_of(taps @ constant),
        states.T / size_of(taps @ states),
        *(trace.fitted for trace in traces),
    ]

    widths = [len(part) for part in parts]
    basis = torch.linalg.qr(torch.cat([avoided.T, torch.randn(len(fc), sum(widths)).to(fc)], 1)).Q
    used = basis[:, len(avoided) :]
    fc /= size_of(taps @ fc.T)
    fc += used @ torch.cat(parts) - basis @ (basis.T @ fc)
    _, ahead_reader, *readers = used.T.split(widths)
    pairs = [CodeReaders(trace.reader, reader) for trace, reader in zip(traces, readers, strict=True)]
    return ContextParts(draft.hidden_norm(taps @ fc.T), pairs, ahead_reader)
