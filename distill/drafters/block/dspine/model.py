"""Implements DSpine, in which each slot hears from the slot before it after every layer.

To walk the block, the last of those writes is done again with the token that was chosen for the slot before. So a
state has two halves: what the head reads, and the state before the last write.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Qwen3Config

from distill.drafters.block.dspine.config import DspineLayout, DspineTraits, read_layout
from distill.drafters.block.dspine.injection import Injection, fit_transfer_space
from distill.drafters.block.dspine.published import translate_tensors
from distill.drafters.block.walk import WalkingBlock
from distill.drafters.checkpoint import is_reduced
from distill.drafters.fits import TINY, regress
from distill.targets import Ends, Pretrained

# The most states of the target, and rows of the head, that the fit of the bigrams uses.
_STATES = 1024
_HEAD_ROWS = 8192
_RIDGE = 0.1


class Dspine(WalkingBlock):
    """Adds the injection to DFlash. Unless bigrams are written into it, it starts by changing no greedy proposal."""

    layout: DspineLayout
    transfer_codebook: Tensor  # [target vocabulary, transfer]. It does not train.
    read_layout = staticmethod(read_layout)

    def __init__(self, config: Qwen3Config, target: Ends, layout: DspineLayout, vocabulary: Tensor) -> None:
        sizes = layout.sizes.for_width(config.hidden_size)
        super().__init__(config, target, replace(layout, sizes=sizes), vocabulary)
        self.injection = Injection(config.hidden_size, config.num_hidden_layers, self.layout)
        codes = torch.zeros(target.vocab_size, sizes.transfer_dim, dtype=self.runtime.dtype, device=self.runtime.device)
        self.register_buffer("transfer_codebook", codes)

    @torch.no_grad()
    def start_transfer_space(self, target: Ends, first: int = 0) -> None:
        """Derive the codebook and the readouts from the target's head, from the channel `first` on."""
        directions, codes = fit_transfer_space(target.head_weight, self.layout.sizes.transfer_dim)
        self.transfer_codebook[:, first:] = codes[:, first:]
        for weight in self.injection.readouts.parameters():
            weight[:first] = 0  # So only a token that is known sends its bigrams, and no slot does.
            weight[first:] = directions[first:]

    @property
    def bigram_rank(self) -> int:
        return min(self.layout.sizes.transfer_dim, self.layout.sizes.message_dim) // 2

    def start_from_bigrams(self, previous: Tensor, following: Tensor, *, final: Tensor) -> None:
        """Put `previous` into the codebook, and fit the last write to raise the logits as `following` would."""
        # The head has fewer channels than tokens, so the fit favours the tokens that the target often predicts.
        shares = self.head(final[:: math.ceil(len(final) / _STATES)]).float().softmax(-1).mean(0)
        common = shares.topk(min(_HEAD_ROWS, len(shares))).indices
        weights = F.normalize(shares[common].sqrt(), p=1, dim=0)
        sides = self.head.weight[common] * self.norm.weight, following[common]
        head, wanted = (weights.sqrt()[:, None] * (side - weights @ side) for side in sides)
        size = (shares @ previous[self.vocabulary].square().mean(1) + TINY).sqrt()
        self.transfer_codebook[:, : previous.shape[1]] = previous / (size * self.injection.length)
        self.injection.pass_on(size * regress(head, wanted, _RIDGE))

    def run_layers(self, hidden: Tensor, tokens: Tensor, **attention: Any) -> Tensor:
        anchors = self._token_features(tokens[:, 0])
        for index, layer in enumerate(self.layers):
            unwritten = layer(hidden, slots=tokens.shape[1], **attention)
            hidden = self.injection(index, unwritten.view(*tokens.shape, -1), anchors).view_as(unwritten)
        return torch.cat([self.norm(hidden), unwritten], -1)

    def head_input(self, states: Tensor) -> Tensor:
        return states[..., : self.config.hidden_size]

    def prepare_scores(self, states: Tensor, candidates: Tensor, logits: Tensor) -> Sequence[Tensor]:
        unwritten = states[..., self.config.hidden_size :]
        size, _, gate = self.injection.read(-1, unwritten)
        return unwritten, size, gate, F.embedding(candidates, self.head.weight)

    def scores(self, prepared: Sequence[Tensor], previous_tokens: Tensor) -> Tensor:
        unwritten, size, gate, rows = prepared
        predecessors = self._token_features(previous_tokens).to(unwritten.dtype)
        states = self.norm(unwritten + size * self.injection.update(-1, gate, predecessors))
        return (rows * states[..., None, :]).sum(-1, dtype=torch.float32)

    def _token_features(self, tokens: Tensor) -> Tensor:
        return self.injection.length * F.embedding(tokens, self.transfer_codebook).float()

    def load_saved(self, tensors: dict[str, Tensor], pretrained: Pretrained) -> None:
        super().load_saved(translate_tensors(pretrained, tensors, layers=len(self.layers)), pretrained)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return any("dspine" in name.lower() for name in config.get("architectures") or ())

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> DspineTraits:
        config, layout = read_layout(pretrained, target)
        return DspineTraits(layout.family, reduced=is_reduced(pretrained, target), config=config, layout=layout)
