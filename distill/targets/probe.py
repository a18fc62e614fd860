"""Checks at load that a target gives its own logits, after a rollback and beside other documents."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from distill.runtime import KVCache
from distill.targets.pretrained import decoder_of

if TYPE_CHECKING:
    from distill.targets.target import Target

_PROMPT = 5
_ACCEPTED = 7
_LENGTH = 10


class Probe:
    """Holds the logits that the stock model gives a few tokens in one pass with no cache, and compares others."""

    @torch.no_grad()
    def __init__(self, model: Any, is_exact: bool) -> None:
        head = model.get_output_embeddings()
        self.tokens = torch.arange(3, 3 + _LENGTH, device=head.weight.device)[None] % len(head.weight)
        self._tolerance = 1e-3 if is_exact else 0.15
        self.expected = model(self.tokens, use_cache=False).logits[0].float()
        self.bare = head(decoder_of(model)(self.tokens, use_cache=False).last_hidden_state[0].to(head.weight.dtype))

    def factor(self, ours: Tensor) -> float:
        """Return the constant by which the model's own logits exceed `ours`, which were made from `bare`."""
        factor = float((ours.float() * self.expected).sum() / ours.float().square().sum())
        return factor if abs(factor - 1) > 1e-2 else 1.0

    def rollback(self, target: "Target") -> Any:
        """Prefill, verify a proposal that goes wrong, go on from where it did, and take a step. Return the cache."""
        tokens = self.tokens
        runtime = replace(target.runtime, cuda_graphs=False)
        cache = target.new_cache() if target.is_general else KVCache(runtime)
        first = target.forward(cache, tokens[:, :_PROMPT], [0], (0,))
        if first.taps.shape != first.final.shape:
            raise ValueError("what enters its layers is not one hidden state for each token")
        proposal = torch.cat([tokens[:, _PROMPT:_ACCEPTED], tokens[:, :2]], 1)
        verified = target.forward(cache, proposal, [_PROMPT]).final[:, : _ACCEPTED - _PROMPT]
        self._compare(target, torch.cat([first.final, verified], 1)[0], "through the cache")
        later = target.forward(cache, tokens[:, _ACCEPTED:-1], [_ACCEPTED]).final
        self._compare(target, later[0], "after a rollback", _ACCEPTED)
        step = target.forward(cache, tokens[:, -1:], [_LENGTH - 1]).final
        self._compare(target, step[0], "in a step of one token", _LENGTH - 1)
        return cache

    def packing(self, target: "Target") -> None:
        """Pack a document behind another, of which it must see nothing."""
        ids = self.tokens[0].tolist()
        self._compare(target, target.forward_packed([ids[::-1], ids], ()).final[_LENGTH:], "behind another document")

    def padding(self, target: "Target") -> None:
        """Pad a row on the left in a batch, and take a step with that row alone."""
        ids = self.tokens[0].tolist()
        cache = target.new_cache()
        first = target.prefill_rows(cache, [ids[::-1], ids[:_PROMPT]]).final[1, -_PROMPT:]
        cache.select(self.tokens.new_ones(1))
        step = target.forward(cache, self.tokens[:, _PROMPT : _PROMPT + 1], [_LENGTH]).final[0]
        self._compare(target, torch.cat([first, step]), "with padding")

    def _compare(self, target: "Target", final: Tensor, when: str, start: int = 0) -> None:
        expected = self.expected[start : start + len(final)]
        gap = float((target.logits(final) - expected).norm() / expected.norm())
        if not gap < self._tolerance:
            raise ValueError(f"{when}, its logits differ from its own by {gap:.1%}")
