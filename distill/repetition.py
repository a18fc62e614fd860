"""Finds text that loops."""

from collections.abc import Sequence

import numpy as np

_REPEATS, _TOKENS = 3, 32


def loops(tokens: Sequence[int]) -> bool:
    """Whether some span stands at least three times in a row, over at least 32 tokens."""
    ids = np.asarray(tokens)
    for period in range(1, len(ids) // _REPEATS + 1):
        breaks = np.flatnonzero(np.r_[True, ids[period:] != ids[:-period], True])
        if np.diff(breaks).max() - 1 + period >= max(_TOKENS, _REPEATS * period):
            return True
    return False
