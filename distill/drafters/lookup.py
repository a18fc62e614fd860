"""Implements prompt lookup, a draft with no weights."""

from collections.abc import Sequence

import torch
from torch import Tensor

from distill import Sampler
from distill.drafters.proposal import Proposal, Shape


class Lookup:
    """Proposes what followed the newest few tokens when they last occurred."""

    feature_layers: tuple[int, ...] = ()

    def __init__(self, longest_match: int = 4) -> None:
        self.longest_match = longest_match

    def start(self, tokens: Sequence[int], features: Tensor) -> "LookupDrafting":
        drafting = LookupDrafting(self.longest_match, features.device)
        drafting.commit(tokens, features)
        return drafting


class LookupDrafting:
    """Indexes one sequence by its n-grams, as it is decoded."""

    def __init__(self, longest_match: int, device: torch.device) -> None:
        self.sizes = range(longest_match, 0, -1)
        self.device = device
        self.tokens: list[int] = []
        self.followers: dict[tuple[int, ...], int] = {}  # An n-gram, and the position after its latest occurrence.

    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        start = next((self.followers[ending] for ending in self._endings() if ending in self.followers), None)
        found = [] if start is None else self.tokens[start : start + shape.depth]
        return Proposal(torch.tensor(found, dtype=torch.long, device=self.device))

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        for token in tokens:
            self.followers |= dict.fromkeys(self._endings(), len(self.tokens))
            self.tokens.append(token)

    def _endings(self) -> list[tuple[int, ...]]:
        return [tuple(self.tokens[-size:]) for size in self.sizes if size <= len(self.tokens)]
