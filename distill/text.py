"""Tokens and users' text, for showing to people."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

from distill.batch import shared_length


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
