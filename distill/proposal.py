"""What a draft is asked for, and what it hands to the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor


@dataclass(frozen=True)
class Shape:
    depth: int  # The longest branch.
    min_confidence: float = 0.0  # A branch ends once its estimated chance of acceptance falls below this.
    nodes: int = 0  # The most tokens in a tree; 0 asks for a chain.


@dataclass(frozen=True)
class Proposal:
    """Tokens that hang from the anchor. Parents come before their children, and siblings in the order of drawing."""

    tokens: Tensor  # [length], as target ids
    probabilities: Tensor | None = None  # [length, vocabulary] that each was really drawn from; None if not drawn
    parents: Sequence[int] | None = None  # Each token's parent, with -1 for the anchor; None for a chain.

    @property
    def rows(self) -> Sequence[int]:
        """For each token, which row of a pass over the anchor and the tokens predicts it."""
        return range(len(self.tokens)) if self.parents is None else [parent + 1 for parent in self.parents]


def ancestry(parents: Sequence[int], device: torch.device) -> Tensor:
    """[nodes, nodes]: each node sees itself and its ancestors. A parent of -1 is outside."""
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return torch.as_tensor(visible, device=device)
