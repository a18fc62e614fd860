"""Records the logits that a stock model gives a few tokens, so that a faster set-up can be checked against them."""

from typing import Any

import torch
from torch import Tensor

from distill.targets.pretrained import text_decoder

LENGTH = 10


class Probe:
    """Holds the logits that the stock model gives a few tokens in one pass with no cache, and compares others."""

    @torch.no_grad()
    def __init__(self, model: Any, is_exact: bool) -> None:
        head = model.get_output_embeddings()
        self.tokens = torch.arange(3, 3 + LENGTH, device=head.weight.device)[None] % len(head.weight)
        self._tolerance = 1e-3 if is_exact else 0.15
        self.expected = model(self.tokens, use_cache=False).logits[0].float()
        self.bare = head(text_decoder(model)(self.tokens, use_cache=False).last_hidden_state[0].to(head.weight.dtype))

    def factor(self, ours: Tensor) -> float:
        """Return the constant by which the model's own logits exceed `ours`, which were made from `bare`."""
        factor = float((ours.float() * self.expected).sum() / ours.float().square().sum())
        return factor if abs(factor - 1) > 1e-2 else 1.0

    def compare(self, logits: Tensor, when: str, start: int = 0) -> None:
        """Raise an error unless these logits, for the tokens from `start` on, are the stock model's."""
        expected = self.expected[start : start + len(logits)]
        gap = float((logits - expected).norm() / expected.norm())
        if not gap < self._tolerance:
            raise ValueError(f"{when}, its logits differ from its own by {gap:.1%}")
