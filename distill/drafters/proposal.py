"""Grows a proposal, a chain or a tree, from any family's logits, with one pass of the draft per depth.

Whether a token is proposed never depends on which token was drawn for that place, or the output would be biased.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from distill import Sampler

DEFAULT_DEPTH = 3  # For a draft whose depth was neither given nor selected.
# A draft's favourite is accepted more often than its probability says, so trees rank by this power of it.
_SHARPNESS = 2.0


@dataclass(frozen=True)
class Shape:
    """Says what to propose: a chain or a tree, and of which size."""

    depth: int  # The longest branch.
    min_confidence: float = 0.0  # A branch ends once its estimated chance of acceptance falls below this.
    nodes: int = 0  # The most tokens in a tree; 0 asks for a chain.
    grower: "Callable[[Level, Reader], Proposal] | None" = None  # Grows the proposal from the anchor in its own way.


@dataclass(frozen=True)
class Proposal:
    """Holds the tokens proposed after an anchor. Parents precede their children, and siblings are in drawing order."""

    tokens: Tensor  # [length], as target ids
    probabilities: Tensor | None = None  # [length, vocabulary] that each was really drawn from; None if not drawn
    parents: Sequence[int] | None = None  # Each token's parent, with -1 for the anchor; None for a chain.

    @property
    def rows(self) -> Sequence[int]:
        """Return, for each token, the row that predicts it in a pass over the anchor and the tokens."""
        return range(len(self.tokens)) if self.parents is None else [parent + 1 for parent in self.parents]


def ancestry(parents: Sequence[int], device: torch.device) -> Tensor:
    """Return a mask [nodes, nodes] in which each node sees itself and its ancestors. A root has the parent -1."""
    visible = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents):
        if parent >= 0:
            visible[node] |= visible[parent]
    return torch.as_tensor(visible, device=device)


@dataclass(frozen=True)
class Level:
    """Holds the tokens of one depth, which the draft reads together. Depth 0 is the anchor."""

    depth: int
    tokens: Tensor  # [width], as target ids
    offset: int = 0  # How many tokens the levels between the anchor and this one held.
    parents: list[int] | slice = field(default_factory=lambda: slice(None))  # Their rows in the level before.
    visible: Tensor | None = None  # [width, offset + width]: each token's branch; None in a chain


Reader = Callable[[Level], Tensor]


def chain(
    level: Level, shape: Shape, sampler: Sampler, *, vocabulary: Tensor, logits_at: Reader, confidence_at: Reader | None
) -> Proposal:
    """Grow a chain. `confidence_at` estimates the next token's chance of acceptance, by default the top probability."""
    tokens = []
    distributions = []
    survival = 1.0
    for depth in range(shape.depth):
        logits = logits_at(level)
        if shape.min_confidence:
            survival *= float(confidence_at(level) if confidence_at else logits.float().softmax(-1).max())
        index, probabilities = sampler.pick(logits)
        level = Level(depth + 1, vocabulary[index], offset=depth)
        tokens.append(level.tokens)
        if probabilities is not None:
            distributions.append(probabilities)
        if survival < shape.min_confidence:  # This token is already computed, so it stays.
            break
    return Proposal(torch.cat(tokens), torch.cat(distributions) if distributions else None)


@dataclass(eq=False)
class _Node:
    score: float  # The estimated chance that its whole branch is accepted.
    parent: "_Node | None" = None
    draws: list[int] = field(default_factory=list)  # Its elder siblings and then itself, in the draft's vocabulary.
    probabilities: Tensor | None = None  # The distribution that the first sibling was drawn from.


def tree(level: Level, shape: Shape, sampler: Sampler, *, vocabulary: Tensor, logits_at: Reader) -> Proposal:
    """Grow a tree of the `shape.nodes` places with the highest estimated chance of acceptance.

    The k-th child is scored from the k-th highest sharpened probability. When sampling, its place is filled with
    the k-th draw without replacement, whatever that token's own probability.
    """
    root = _Node(1.0)
    device = vocabulary.device
    frontier = [root]
    kept = list[_Node]()
    read = list[_Node]()
    for depth in range(1, shape.depth + 1):
        children = _children(frontier, logits_at(level), sampler, count=min(shape.nodes, len(vocabulary)))
        # The sort is stable, so that a tie never parts a node from its parent or an elder sibling.
        kept = sorted([*kept, *children], key=lambda node: -node.score)[: shape.nodes]
        rows: dict[_Node | None, int] = {node: row for row, node in enumerate(frontier)}
        # The last place is not read: its children could not be kept.
        frontier = [n for n in kept[: shape.nodes - 1] if n.parent in rows and n.score >= shape.min_confidence]
        if not frontier or depth == shape.depth:
            break
        visible = ancestry(_parents([*read, *frontier]), device)[len(read) :]
        parents = [rows[node.parent] for node in frontier]
        level = Level(depth, _tokens(frontier, vocabulary), offset=len(read), parents=parents, visible=visible)
        read += frontier
    nodes = list(_descendants(root, kept))
    return Proposal(_tokens(nodes, vocabulary), _draw_distributions(nodes), _parents(nodes))


def _children(frontier: list[_Node], logits: Tensor, sampler: Sampler, count: int) -> Iterator[_Node]:
    probabilities = None if sampler.sampling.greedy else sampler.sampling.probabilities(logits)
    scores = logits.float() if probabilities is None else probabilities.log()
    shares, indices = (_SHARPNESS * scores).softmax(-1).topk(count)
    if probabilities is not None:
        indices = sampler.distinct(probabilities, count)
    for row, (parent, ranked, drawn) in enumerate(zip(frontier, shares.tolist(), indices.tolist(), strict=True)):
        distribution = None if probabilities is None else probabilities[row]
        for k, share in enumerate(filter(None, ranked if distribution is None else _acceptance_estimates(ranked))):
            yield _Node(parent.score * share, parent, draws=drawn[: k + 1], probabilities=distribution)


def _acceptance_estimates(shares: list[float]) -> Iterator[float]:
    """Estimate each draw's chance of acceptance, assuming at least a half once its elder siblings are rejected."""
    left = mass = 1.0
    for share in filter(None, shares):
        # A draw is often accepted even where the draft is unsure, since the target is mostly unsure there too.
        rate = max(0.5, share / max(mass, share))
        yield left * rate
        left *= 1 - rate
        mass -= share


def _descendants(node: _Node, kept: list[_Node]) -> Iterator[_Node]:
    """Yield a node's descendants depth first, so that the likeliest branch lies in the target's cache like a chain."""
    for child in kept:
        if child.parent is node:
            yield child
            yield from _descendants(child, kept)


def _tokens(nodes: list[_Node], vocabulary: Tensor) -> Tensor:
    return vocabulary[[node.draws[-1] for node in nodes]]


def _parents(nodes: list[_Node]) -> list[int]:
    places: dict[_Node | None, int] = {node: place for place, node in enumerate(nodes)}
    return [places.get(node.parent, -1) for node in nodes]


def _draw_distributions(nodes: list[_Node]) -> Tensor | None:
    """Return the distribution that each node was drawn from, which is without its elder siblings."""
    distributions = [node.probabilities for node in nodes if node.probabilities is not None]
    if not distributions:
        return None
    left = torch.stack(distributions)
    for row, node in enumerate(nodes):
        if elders := node.draws[:-1]:
            left[row, elders] = 0
    return left / left.sum(1, keepdim=True)
