"""Finds the earlier places where a text's ending also stands, and the tokens that followed there."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

_LONGEST = 32  # A longer match says no more.
_OCCURRENCES = 48  # Only so many of a token's latest occurrences begin a new match, which bounds the work.
_CANDIDATES = 3
# A match's vote grows by this factor with each token, up to this length.
_VOTE_BASE = 3.0
_VOTE_LENGTH = 8


class Match(NamedTuple):
    """Holds the evidence that a token comes next."""

    length: int  # Of the longest match that it followed.
    repeats: int  # The matches of that length that it followed.
    share: float  # Its share of the votes of all matches.
    distance: int  # How far back the latest of its longest matches ends.


class Matches:
    """Keeps the matches of a growing text's ending. The text can be cut back to try other continuations."""

    def __init__(self, tokens: Sequence[int]) -> None:
        self.tokens = list(tokens[:-_LONGEST])
        self._places = defaultdict[int, list[int]](list)
        for place, token in enumerate(self.tokens):
            self._places[token].append(place)
        self._history: list[dict[int, int]] = [{}]  # After each token: the matches' lengths, by their next place.
        self.settle(tokens[-_LONGEST:])

    def append(self, token: int) -> None:
        """Add a token that `settle` will take back."""
        places = self._places[token]
        tokens = self.tokens
        lengths = {place + 1: 1 for place in places[-_OCCURRENCES:]}
        continued = ((place + 1, length) for place, length in self._history[-1].items() if tokens[place] == token)
        lengths |= {place: min(length + 1, _LONGEST) for place, length in continued}
        if len(lengths) > 2 * _OCCURRENCES:  # In a loop, every earlier turn of it matches.
            lengths = dict(sorted(lengths.items(), key=lambda item: item[::-1])[-_OCCURRENCES:])
        places.append(len(tokens))
        tokens.append(token)
        self._history.append(lengths)

    def settle(self, tokens: Sequence[int]) -> None:
        """Take back all that was appended since the last call, and add `tokens` for good."""
        while len(self._history) > 1:
            self._places[self.tokens.pop()].pop()
            self._history.pop()
        for token in tokens:
            self.append(token)
        del self._history[:-1]

    def candidates(self) -> dict[int, Match]:
        """Return the few tokens with the most votes to come next, the best first."""
        votes = defaultdict[int, float](float)
        found = defaultdict[int, list[tuple[int, int]]](list)
        for place, length in self._history[-1].items():
            votes[self.tokens[place]] += _VOTE_BASE ** min(length, _VOTE_LENGTH)
            found[self.tokens[place]].append((length, place))
        total = sum(votes.values())
        best = {}
        for token in sorted(votes, key=lambda token: (votes[token], max(found[token])), reverse=True)[:_CANDIDATES]:
            length, place = max(found[token])
            count = sum(other == length for other, _ in found[token])
            best[token] = Match(length, count, votes[token] / total, distance=len(self.tokens) - place)
        return best
