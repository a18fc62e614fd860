"""Implements DFlash2's selector, which ranks a slot's top tokens again once the token before it is known."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from distill.drafters.vocab import carry_rows


class Selector(nn.Module):
    """Scores candidate c after token t, in a slot with state h, as logit(c) + <A[t] * W h, B[c]>.

    A has a row for each of the target's tokens, since any of them can be the anchor. B covers the draft's vocabulary.
    """

    def __init__(self, size: int, *, target_tokens: int, draft_tokens: int, rank: int) -> None:
        super().__init__()
        # With B at zero the selector starts by changing nothing. A and W must then be large enough to move B.
        self.predecessor_codebook = nn.Parameter(0.3 * torch.randn(target_tokens, rank))
        self.successor_codebook = nn.Parameter(torch.zeros(draft_tokens, rank))
        self.hidden_projection = nn.Linear(size, rank, bias=False)

    def change_vocabulary(self, old: Tensor, new: Tensor) -> None:
        """Move B to the `new` vocabulary. An added token starts with its logit unchanged."""
        neutral = torch.zeros(len(new), self.successor_codebook.shape[1])
        self.successor_codebook = nn.Parameter(carry_rows(self.successor_codebook, old, new, start=neutral))

    def prepare(self, states: Tensor, candidates: Tensor, logits: Tensor) -> Sequence[Tensor]:
        """Return the candidates' logits [..., top_k], their rows of B [..., top_k, rank], and W h [..., rank]."""
        return logits, F.embedding(candidates, self.successor_codebook), self.hidden_projection(states)

    def scores(self, prepared: Sequence[Tensor], previous_tokens: Tensor) -> Tensor:
        logits, codes, gate = prepared
        query = F.embedding(previous_tokens, self.predecessor_codebook) * gate
        return logits.float() + (codes * query[..., None, :]).sum(-1, dtype=torch.float32)
