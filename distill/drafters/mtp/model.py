"""Implements an MTP head. Row t pairs the target's final state at t with token t + 1, and predicts token t + 2."""

import copy
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModel

from distill import Batch, require
from distill.drafters.base import Drafter, Unroll, merged_copy
from distill.drafters.checkpoint import require_fit
from distill.drafters.feedback import FeedbackDrafting
from distill.drafters.mtp.config import MtpTraits
from distill.drafters.mtp.files import MARK, HeadFiles
from distill.runtime import IMPLEMENTATION, CachedStep, Layer, Step, UnrolledAttention, in_blocks
from distill.targets import FINAL, Ends, Pretrained


class Mtp(Drafter):
    """Drafts with the target's own kind of layer, embedding and head. Each later depth reads its normed output."""

    replays_bundles = True

    def __init__(self, files: HeadFiles, target: Ends) -> None:
        super().__init__(target, (FINAL,), torch.arange(target.vocab_size))
        self.files = files
        self.config = files.layout.decoder_config(files.pretrained.config)
        self.decoder = AutoModel.from_config(self.config, attn_implementation=IMPLEMENTATION, dtype=torch.float32)
        self.decoder.set_input_embeddings(None)
        *_, norm = (child for child in self.decoder.children() if "Norm" in type(child).__name__)
        self.embedding_norm = copy.deepcopy(norm)
        self.hidden_norm = copy.deepcopy(norm)
        self.fc = nn.Linear(2 * self.config.hidden_size, self.config.hidden_size, bias=False)
        self.embedding = target.embedding.weight.detach()
        self.head = target.frozen_head(self.vocabulary)

    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        return self.head(states)

    def advance(self, step: Step, tokens: Tensor, hidden: Tensor, positions: Tensor) -> Tensor:
        """Map tokens [rows, width] and the normed states [rows, width, hidden] before them to the next such states."""
        dtype = self.hidden_norm.weight.dtype
        embedded = F.embedding(tokens, self.embedding).to(dtype)
        if self.files.layout.zeroes_first:
            embedded = embedded * (positions != 0)[..., None]
        mixed = self.fc(torch.cat([self.embedding_norm(embedded), self.hidden_norm(hidden.to(dtype))], -1)).to(dtype)
        return self.decoder(inputs_embeds=mixed, position_ids=positions, use_cache=False, step=step).last_hidden_state

    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        """Unroll as engines decode: each depth sees the keys of depth 0 before its anchor, and those of its chain."""
        chain, valid = batch.chain(depth)
        rows = batch.anchors - 1
        keys, values = in_blocks(self._context, batch.labels, features, batch.positions)
        step = _UnrolledStep([keys], [values])
        hidden = features[rows]
        tokens = batch.labels[rows]
        states = []
        for d in range(depth):
            step.attention = UnrolledAttention(batch, slots=1, extras=d, kernel=self.runtime.attention)
            step.depth = d
            states.append(self.advance(step, tokens[None], hidden[None], positions=batch.positions[None, rows] + d)[0])
            hidden = states[-1]
            tokens = batch.labels[chain[:, d]]
        return Unroll(torch.stack(states, 1), valid)

    def _context(self, tokens: Tensor, states: Tensor, positions: Tensor) -> list[Tensor]:
        """Return the keys and values of depth 0 for all rows."""
        step = _UnrolledStep()
        with suppress(_HasContext):
            self.advance(step, tokens[None], states[None], positions=positions[None])
        return [*step.keys, *step.values]

    def start(self, tokens: Sequence[int], features: Tensor) -> FeedbackDrafting:
        return FeedbackDrafting(self, tokens, features)

    def from_hidden(self, step: CachedStep, tokens: Tensor, hidden: Tensor) -> tuple[Tensor]:
        return (self.advance(step, tokens, hidden, positions=step.positions),)

    from_taps = from_hidden  # The target's final state is normed, as the head's own output is.

    def prepare_for_inference(self) -> Self:
        self.head = self.head.prepare_for_inference()
        return super().prepare_for_inference()

    def save(self, folder: Path) -> None:
        weights = {name: weight.to(self.runtime.dtype) for name, weight in merged_copy(self).named_parameters()}
        self.files.write(folder, weights, ends=(self.embedding, self.head.weight))

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return bool(config.get(MARK))

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> MtpTraits:
        config = pretrained.config
        kind = target.config.model_type
        fault = f"{pretrained.name} is the head of a {config.model_type}, and {target.name} is a {kind}."
        require(config.model_type == kind, fault)
        require_fit(pretrained, config.to_dict() | {"num_target_layers": config.num_hidden_layers}, target)
        HeadFiles(pretrained).require_head()
        return MtpTraits("mtp", config=config, is_quantised=pretrained.is_quantised)

    @classmethod
    def load(cls, pretrained: Pretrained, target: Ends) -> Self:
        """Load a saved head, or the one in a target's own files."""
        cls.traits(pretrained, target.pretrained)
        files = HeadFiles(pretrained)
        draft = cls(files, target)
        if target.head_weight.is_meta:  # A plan on paper reads no weights.
            return draft.to(target.runtime.device)
        own = draft.state_dict()
        unread = files.unread(list(own))
        require(not unread, f"The MTP head of {pretrained.name} has unknown tensors: {', '.join(unread[:5])}.")
        for name, tensor in own.items():
            stored = files.read(name)
            require(stored.shape == tensor.shape, f"In the MTP head of {pretrained.name}, {name} is misshapen.")
            tensor.copy_(stored)
        return draft.to(target.runtime.device)


class _HasContext(Exception):
    """Ends the pass over all rows, of which only the keys and values are needed."""


@dataclass
class _UnrolledStep:
    """Collects the keys and values of the context and of each later depth, and attends to them."""

    keys: list[Tensor] = field(default_factory=list)
    values: list[Tensor] = field(default_factory=list)
    attention: UnrolledAttention | None = None  # None while the context is read.
    depth: int = 0

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        if self.attention is None or self.depth:  # At depth 0, an anchor's own row is a part of the context.
            self.keys.append(keys)
            self.values.append(values)
        if self.attention is None:
            raise _HasContext
        return self.attention(layer, queries, self.keys, self.values)
