"""The acceptance rule, on tensors alone."""

import torch
import torch.nn.functional as F
from torch import Tensor

from distill.batch import shared_length
from distill.drafters.base import Proposal
from distill.sampling import Sampler, argmax, draw


def verify(logits: Tensor, proposal: Proposal, sampler: Sampler) -> list[int]:
    """The accepted tokens and one of the target's own, distributed exactly as the target alone would give them.

    logits [length + 1, vocabulary] are the target's at the anchor and at each proposed token.
    """
    proposed = proposal.tokens.tolist()
    if sampler.sampling.greedy:
        best = argmax(logits).tolist()
        return best[: shared_length(proposed, best) + 1]
    p = sampler.sampling.probabilities(logits)
    q = proposal.probabilities
    if q is None:
        q = torch.zeros_like(p[:-1]).scatter_(1, proposal.tokens[:, None], 1.0)
    index = proposal.tokens[:, None]
    count = [*accepts(p.gather(1, index)[:, 0], q.gather(1, index)[:, 0], sampler).tolist(), False].index(False)
    leftover = p[count] if count == len(proposed) else F.relu(p[count] - q[count])
    leftover = torch.where(leftover.sum() > 0, leftover, p[count])  # Rounding can reject where p equals q.
    return [*proposed[:count], int(draw(leftover[None], sampler.uniforms(1)))]


def accepts(p: Tensor, q: Tensor, sampler: Sampler) -> Tensor:
    """Each token with probability min(1, p / q)."""
    return sampler.uniforms(len(p)) * q < p
