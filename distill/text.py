"""Helpers for tokens and users' text: finding loops, and showing text to people safely."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from distill.batch import shared_length
from distill.files import digest

_REPEATS, _TOKENS = 3, 32


def pieces(tokenizer: Any, ids: Sequence[int], ends: Sequence[int]) -> list[str]:
    """The text of ids, cut after each of `ends` tokens. A character that spans a cut goes to the later piece."""
    whole = tokenizer.decode(list(ids))
    cuts = [0]
    for end in ends:
        cuts.append(max(cuts[-1], shared_length(whole, tokenizer.decode(list(ids[:end])))))
    return [whole[start:end] for start, end in itertools.pairwise(cuts)]


def printable(text: object) -> str:
    """Control characters spelt out, so that they cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def without_prose(value: Any) -> Any:
    """Settings for files that get published: switches and single words stay, and other text becomes its hash."""
    if isinstance(value, dict):
        return {key: without_prose(part) for key, part in value.items()}
    if isinstance(value, list):
        return [without_prose(part) for part in value]
    is_prose = isinstance(value, str) and not re.fullmatch(r"[A-Za-z0-9_.-]{0,16}", value)
    return f"<text {digest(value)[:8]}>" if is_prose else value


def loops(tokens: Sequence[int]) -> bool:
    """Whether some span stands at least three times in a row, over at least 32 tokens."""
    ids = np.asarray(tokens)
    for period in range(1, len(ids) // _REPEATS + 1):
        breaks = np.flatnonzero(np.r_[True, ids[period:] != ids[:-period], True])
        if np.diff(breaks).max() - 1 + period >= max(_TOKENS, _REPEATS * period):
            return True
    return False
