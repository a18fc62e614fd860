"""Tokenises a chat piece by piece, so that the history that its turns repeat goes through the tokenizer once."""

import functools
import itertools
import re
from typing import Any

from distill import Prompt

_REMEMBERED = 1 << 14  # Pieces: enough for the chats that a log has open at one time.


class PieceTokenizer:
    """Cuts text before added tokens. The tokenizer does so too before anything else, so the ids are the same."""

    def __init__(self, tokenizer: Any) -> None:
        added = list(tokenizer.added_tokens_decoder.values())
        longest_first = sorted((token.content for token in added), key=len, reverse=True)
        self._added = re.compile("|".join(map(re.escape, longest_first)) or "(?!)")
        # Any other added token depends on the text before it.
        self._cuts = {
            t.content for t in added if not (t.lstrip or t.single_word or t.normalized or t.content[0].isspace())
        }
        self._ids = functools.lru_cache(_REMEMBERED)(
            lambda text: tuple(tokenizer.encode(text, add_special_tokens=False, verbose=False))
        )

    def __call__(self, text: str) -> Prompt:
        cuts = [0, *(match.start() for match in self._added.finditer(text) if match[0] in self._cuts), len(text)]
        return tuple(itertools.chain(*(self._ids(text[start:end]) for start, end in itertools.pairwise(cuts))))
