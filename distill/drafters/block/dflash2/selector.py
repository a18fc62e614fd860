"""Implements DFlash2's selector, which ranks a slot's top tokens again once the token before it is known."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.drafters.vocab import carry_rows


class Candidates(NamedTuple):
    """Holds all of the candidates' scores that does not depend on the previous token."""

    indices: Tensor  # [..., top_k], in the draft's vocabulary
    logits: Tensor  # [..., top_k]
    codes: Tensor  # [..., top_k, rank]: their rows of the successor codebook
    gate: Tensor  # [..., rank]: the slot's projected state


class Selector(nn.Module):
    """Scores candidate c after token t, in a slot with state h, as logit(c) + <A[t] * W h, B[c]>.

    A has a row for each of the target's tokens, since any of them can be the anchor. B covers the draft's vocabulary.
    """

    def __init__(self, size: int, *, target_tokens: int, draft_tokens: int, rank: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.draft_tokens = draft_tokens
        # With B at zero the selector starts by changing nothing. A and W must then be large enough to move B.
        self.predecessor_codebook = nn.Parameter(0.3 * torch.randn(target_tokens, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(draft_tokens, rank))
        self.hidden_projection = nn.Linear(size, rank, bias=False)

    def change_vocabulary(self, old: Tensor, new: Tensor) -> None:
        """Move B to the `new` vocabulary. An added token starts with its logit unchanged."""
        neutral = torch.zeros(len(new), self.successor_codebook.shape[1])
        self.successor_codebook = nn.Parameter(carry_rows(self.successor_codebook, old, new, start=neutral))
        self.draft_tokens = len(new)

    def candidates(self, states: Tensor, logits: Tensor, labels: Tensor | None = None) -> Candidates:
        """Take the top tokens of logits [..., draft vocabulary]. A label [...] that is missing replaces the last."""
        indices = logits.detach().topk(self.top_k).indices
        if labels is not None:
            is_there = (indices == labels[..., None]).any(-1)
            indices[..., -1] = torch.where(is_there, indices[..., -1], labels)
        codes = F.embedding(indices, self.successor_codebook)
        return Candidates(indices, logits.gather(-1, indices), codes, gate=self.hidden_projection(states))

    def scores(self, candidates: Candidates, previous_tokens: Tensor) -> Tensor:
        """Return the candidates' scores [..., top_k] in fp32, after `previous_tokens` [...] given as target ids."""
        query = F.embedding(previous_tokens, self.predecessor_codebook) * candidates.gate
        return candidates.logits.float() + (candidates.codes * query[..., None, :]).sum(-1, dtype=torch.float32)

    def logits(self, candidates: Candidates, previous_tokens: Tensor) -> Tensor:
        """Spread the scores to logits [..., draft vocabulary], in which every other token is impossible."""
        scores = self.scores(candidates, previous_tokens)
        logits = scores.new_full((*scores.shape[:-1], self.draft_tokens), -math.inf)
        return logits.scatter_(-1, candidates.indices.expand_as(scores), scores)

    def loss(
        self, states: Tensor, previous_tokens: Tensor, *, logits: Tensor, labels: Tensor, temperature: float
    ) -> Tensor:
        """Return the cross-entropy [...] of each label among the candidates, or 0 where the label is -1."""
        known = labels.clamp(min=0)
        candidates = self.candidates(states, logits, known)
        log_q = (self.scores(candidates, previous_tokens) / temperature).log_softmax(-1)
        return -(log_q * (candidates.indices == labels[..., None])).sum(-1)
