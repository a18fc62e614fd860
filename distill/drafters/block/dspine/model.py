"""Implements DSpine, in which each slot hears from the slot before it after every layer.

To walk the block, the last of those writes is done again with the token that was chosen for the slot before. So a
state has two halves: what the head reads, and the state before the last write.
"""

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
from distill.targets import Ends, Pretrained


class Dspine(WalkingBlock):
    """Adds the injection to DFlash. It starts by leaving the greedy proposals unchanged."""

    layout: DspineLayout
    transfer_codebook: Tensor  # [target vocabulary, transfer], in rows of length 1. It does not train.
    read_layout = staticmethod(read_layout)

    def __init__(self, config: Qwen3Config, target: Ends, layout: DspineLayout, vocabulary: Tensor) -> None:
        sizes = layout.sizes.for_width(config.hidden_size)
        super().__init__(config, target, replace(layout, sizes=sizes), vocabulary)
        self.injection = Injection(config.hidden_size, config.num_hidden_layers, self.layout)
        codes = torch.zeros(target.vocab_size, sizes.transfer_dim, dtype=self.runtime.dtype, device=self.runtime.device)
        self.register_buffer("transfer_codebook", codes)

    @torch.no_grad()
    def start_transfer_space(self, target: Ends) -> None:
        """Derive the codebook from the target's head, and let every readout start along the same directions."""
        directions, codes = fit_transfer_space(target.head_weight, self.layout.sizes.transfer_dim)
        self.transfer_codebook.copy_(codes)
        for weight in self.injection.readouts.parameters():
            weight.copy_(directions)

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
