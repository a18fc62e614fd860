"""Finds loops in tokens, and prepares users' text so that it is safe to show or publish."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from distill.documents import shared_length
from distill.files import digest
from distill.marks import strip_marks

_REPEATS = 3
_TOKENS = 32


def pieces(tokenizer: Any, ids: Sequence[int], ends: Sequence[int]) -> list[str]:
    """Decode ids into pieces that end after each of `ends` tokens. A character across a cut goes to the later one."""
    ids = strip_marks(ids)
    whole = tokenizer.decode(ids)
    cuts = [0]
    for end in ends:
        cuts.append(max(cuts[-1], shared_length(whole, tokenizer.decode(ids[:end]))))
    return [whole[start:end] for start, end in itertools.pairwise(cuts)]


def printable(text: object) -> str:
    """Escape the control characters in a text, so that they cannot drive a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], str(text))


def without_prose(value: Any) -> Any:
    """Replace the text in settings by its hash, for files that get published. Switches and single words stay."""
    if isinstance(value, dict):
        return {key: without_prose(part) for key, part in value.items()}
    if isinstance(value, list):
        return [without_prose(part) for part in value]
    is_prose = isinstance(value, str) and not re.fullmatch(r"[A-Za-z0-9_.-]{0,16}", value)
    return f"<text {digest(value)[:8]}>" if is_prose else value


def loops(tokens: Sequence[int]) -> bool:
    """Return whether some span occurs at least three times in a row, covering at least 32 tokens."""
    ids = np.asarray(tokens)
    for period in range(1, len(ids) // _REPEATS + 1):
        breaks = np.flatnonzero(np.r_[True, ids[period:] != ids[:-period], True])
        if np.diff(breaks).max() - 1 + period >= max(_TOKENS, _REPEATS * period):
            return True
    return False
