"""Implements the acceptance rules on plain tensors. Each yields tokens distributed exactly as the target's own."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Sampler, argmax
from distill.drafters import Proposal


class Verified(NamedTuple):
    path: list[int]  # The accepted branch, as indices into the proposal.
    token: int  # The target's own token, which follows that branch.


def verify(logits: Tensor, proposal: Proposal, sampler: Sampler) -> Verified:
    """Verify a chain or tree token by token: walk down from the anchor, trying each node's children in turn.

    logits [length + 1, vocabulary] are the target's at the anchor and at each proposed token.
    """
    tokens = proposal.tokens.tolist()
    rows = proposal.rows
    path = list[int]()
    row = 0
    if sampler.sampling.greedy:
        best = argmax(logits).tolist()
        for node, token in enumerate(tokens):
            if rows[node] == row and token == best[row]:
                path.append(node)
                row = node + 1
        return Verified(path, best[row])
    p, q = _distributions(logits, proposal, sampler)
    # One draw for all tokens spares a GPU a wait per token. It is valid only for a node's first child.
    firsts = accepts(p[list(rows), proposal.tokens], q.gather(1, proposal.tokens[:, None])[:, 0], sampler)
    leftover = None
    for node, token in enumerate(tokens):
        if rows[node] == row:
            if firsts[node] if leftover is None else accepts(leftover[None, token], q[node, None, token], sampler)[0]:
                path.append(node)
                row = node + 1
                leftover = None
            else:
                leftover = _excess(p[row] if leftover is None else leftover, q[node])
    return Verified(path, sampler.choice(p[row] if leftover is None else leftover))


def verify_block(logits: Tensor, proposal: Proposal, sampler: Sampler) -> Verified:
    """Verify a sampled chain as a block (Sun et al., 2024): a later token the target likes can save an earlier one.

    All other proposals go to `verify`, which takes the same arguments.
    """
    if sampler.sampling.greedy or proposal.parents is not None or not len(proposal.tokens):
        return verify(logits, proposal, sampler)
    p, q = _distributions(logits, proposal, sampler)
    index = proposal.tokens[:, None]
    weights = [1.0]
    for ratio in (p.gather(1, index) / q.gather(1, index))[:, 0].tolist():
        weights.append(min(1.0, weights[-1] * ratio))
    weight = p.new_tensor(weights)  # The chance that a prefix is kept, over all that might have followed it.
    excess = F.relu(weight[:-1, None] * p[:-1] - q)
    mass = excess.sum(1)[1:]
    spare = 1 - weight[1:-1]
    chances = torch.cat([torch.where(mass + spare > 0, mass / (mass + spare), 1), weight[-1:]])
    count = max((length for length, kept in enumerate(sampler.coins(chances), 1) if kept), default=0)
    following = p[count] if count == len(index) else _excess(weight[count] * p[count], q[count], p[count])
    return Verified(list(range(count)), sampler.choice(following))


def accepts(p: Tensor, q: Tensor, sampler: Sampler) -> list[bool]:
    """Draw whether to accept each token, with probability min(1, p / q)."""
    return sampler.coins(p / q)


def _distributions(logits: Tensor, proposal: Proposal, sampler: Sampler) -> tuple[Tensor, Tensor]:
    p = sampler.sampling.probabilities(logits)
    if proposal.probabilities is None:
        return p, torch.zeros_like(p[:-1]).scatter_(1, proposal.tokens[:, None], 1.0)
    return p, proposal.probabilities


def _excess(p: Tensor, q: Tensor, otherwise: Tensor | None = None) -> Tensor:
    """Return max(p - q, 0), normalised. If rounding rejected where p equals q, return `otherwise`, by default p."""
    excess = F.relu(p - q)
    return torch.where(excess.sum() > 0, excess / excess.sum(), p if otherwise is None else otherwise)
