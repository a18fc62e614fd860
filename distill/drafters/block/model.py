"""Implements DFlash and DSpark, which draft a whole block of tokens in one pass.

The block is the anchor followed by mask tokens. It sees itself in both directions, and the target's features before
the anchor, which enter every layer as keys and values. DSpark also predicts from the anchor's slot, lets each token
bias the next one's logits (the Markov head), and estimates its own acceptance (the confidence head).
A layer may see only a window of the context and, in drafts from elsewhere, only the block's earlier slots.
"""

import itertools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Qwen3Config
from transformers.models.qwen3.modeling_qwen3 import Qwen3DecoderLayer, Qwen3RMSNorm, Qwen3RotaryEmbedding

from distill import Batch, Sampler, require
from distill.drafters.base import HasHeadInput, Unroll
from distill.drafters.block.config import BlockLayout, BlockTraits, read_layout
from distill.drafters.checkpoint import OWN_HEAD, is_reduced, read_tensors, save_flat
from distill.drafters.layers import heads
from distill.drafters.proposal import Level, Proposal, Reader, Shape
from distill.drafters.tables import EMBEDDING, HEAD, MASK, is_copy, own_tables, read_mask, write_mask
from distill.drafters.tapped import TappedDrafter
from distill.drafters.vocab import carry_head, carry_rows
from distill.runtime import (
    IMPLEMENTATION,
    CachedStep,
    Layer,
    Step,
    UnrolledAttention,
    in_blocks,
    masked_attention,
    sliding_window,
)
from distill.runtime.attention import Mask
from distill.targets import Ends, Pretrained, linear_of


class BlockLayer(Qwen3DecoderLayer):
    """A Qwen3 layer, renamed so that it is not fused: the fused layer is causal, and hides the projections."""


class Block(TappedDrafter, HasHeadInput):
    """Implements both DFlash and DSpark. DFlash is the case with no Markov head and no confidence head."""

    parallel = True
    replays_bundles = True
    read_layout = staticmethod(read_layout)

    def __init__(self, config: Qwen3Config, target: Ends, layout: BlockLayout, vocabulary: Tensor) -> None:
        super().__init__(target, layout.taps, vocabulary)
        config._attn_implementation = IMPLEMENTATION
        self.config = config
        self.layout = layout
        size = config.hidden_size
        rank = layout.markov_rank
        self.head = target.frozen_head(vocabulary)  # The engines take it from the target too.
        self.mask_vector: Tensor | None = None  # In a draft from elsewhere, it may replace the mask token's embedding.
        self.hidden_norm = Qwen3RMSNorm(size, config.rms_norm_eps)
        self.norm = Qwen3RMSNorm(size, config.rms_norm_eps)
        self.layers = nn.ModuleList(self.new_layer(index) for index in range(config.num_hidden_layers))
        self.causal = layout.causal_layers(config)
        self.rope = Qwen3RotaryEmbedding(config)
        self.markov_head: Any = nn.ModuleDict()
        if rank:
            previous = nn.Embedding(target.vocab_size, rank)
            self.markov_head["markov_w1"] = previous
            self.markov_head["markov_w2"] = nn.Linear(rank, len(vocabulary), bias=False)
            nn.init.normal_(previous.weight, std=0.1)
        self.confidence_head = nn.ModuleDict({"proj": nn.Linear(size + rank, 1)} if layout.confidence else {})

    def new_layer(self, index: int) -> nn.Module:
        return BlockLayer(self.config, index)

    def pass_anchor_on(self) -> bool:
        """Have the first slot that predicts read the anchor before any attention, and return whether it can."""
        return self.layout.from_anchor

    @property
    def bigram_rank(self) -> int:
        """Return the rank of the draft's table of which token follows which, or 0 if it has none."""
        return self.layout.markov_rank

    def start_from_bigrams(self, previous: Tensor, following: Tensor, *, final: Tensor) -> None:
        """Fill that table from the factors of `fit_bigrams`. `final` [rows, hidden] are some of the target's states."""
        rank = previous.shape[1]
        self.markov_head["markov_w1"].weight[:, :rank] = previous
        self.markov_head["markov_w2"].weight[:, :rank] = following

    def head_input(self, states: Tensor) -> Tensor:
        return states

    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        return self.head(states) + self.markov_bias(previous_tokens) if self.markov_head else self.head(states)

    def reader(self, states: Tensor) -> Reader:
        """Return the `logits_at` of one block's states [depth, 1, hidden], for decoding."""
        logits = self.head(states)  # One reading of the head serves all slots.

        def logits_at(level: Level) -> Tensor:
            shared = logits[level.depth].expand(len(level.tokens), -1)
            return shared + self.markov_bias(level.tokens) if self.markov_head else shared

        return logits_at

    def markov_bias(self, previous_tokens: Tensor) -> Tensor:
        return self.markov_head["markov_w2"](self.markov_head["markov_w1"](previous_tokens))

    def confidence(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the logit [...] of the chance that the token after `previous_tokens` is accepted."""
        previous = self.markov_head["markov_w1"](previous_tokens).to(states.dtype)
        return self.confidence_head["proj"](torch.cat([states, previous], -1))[..., 0]

    def block(self, anchors: Tensor, depth: int) -> Tensor:
        """Pad tokens [anchors] with masks to [anchors, slots], only as wide as the depth needs, as the engines do."""
        masks = depth - 1 if self.layout.from_anchor else depth
        return F.pad(anchors[:, None], (0, masks), value=self.layout.mask_token)

    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        chain, valid = batch.chain(depth)
        tokens = self.block(batch.tokens[batch.anchors], depth)
        slots = tokens.shape[1]
        positions = batch.positions[batch.anchors, None] + torch.arange(slots, device=tokens.device)
        kinds = [
            (sliding_window(layer.self_attn), causal) for layer, causal in zip(self.layers, self.causal, strict=True)
        ]
        rules = {
            (window, causal): UnrolledAttention(
                batch, slots=slots, extras=1, kernel=self.runtime.attention, window=window and window - 1, causal=causal
            )
            for window, causal in dict.fromkeys(kinds)
        }
        context = in_blocks(lambda x, at: [*itertools.chain(*self._context(x, at[None]))], features, batch.positions)
        step = _UnrollStep([rules[kind] for kind in kinds], list(zip(context[::2], context[1::2], strict=True)))
        states = self._states(step, tokens, positions.view(1, -1)).view(len(tokens), slots, -1)[:, -depth:]
        return Unroll(states, valid, self.confidence(states, batch.tokens[chain]) if self.confidence_head else None)

    def start(self, tokens: Sequence[int], features: Tensor) -> "BlockDrafting":
        return BlockDrafting(self, tokens, features)

    def write_context(self, step: CachedStep, taps: Tensor) -> tuple[Tensor, ...]:
        for index, (keys, values) in enumerate(self._context(taps[0].to(self.norm.weight.dtype), step.positions)):
            step.write(index, keys, values)
        return ()

    def forward_block(self, step: CachedStep, tokens: Tensor) -> tuple[Tensor]:
        return (self._states(_DecodeStep(step, self.causal), tokens, step.positions),)

    def _context(self, taps: Tensor, positions: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Compute each layer's keys and values [1, kv_heads, length, dim] from taps [length, ...]."""
        context = self.hidden_norm(self.fc(taps))
        dim = self.config.head_dim
        rope = self.rope(context, positions)
        attentions = [layer.get_submodule("self_attn") for layer in self.layers]
        return [
            (heads(a.k_proj, context, dim, rope=rope, norm=a.k_norm), heads(a.v_proj, context, dim)) for a in attentions
        ]

    def _states(self, step: Step, tokens: Tensor, positions: Tensor) -> Tensor:
        """Run blocks of tokens [blocks, slots] end to end in one row, and return its states [1, length, hidden]."""
        hidden = F.embedding(tokens.view(1, -1), self.embedding).to(self.norm.weight.dtype)
        if self.mask_vector is not None:
            hidden = torch.where(tokens.view(1, -1, 1) == self.layout.mask_token, self.mask_vector.to(hidden), hidden)
        return self.run_layers(hidden, tokens, position_embeddings=self.rope(hidden, positions), step=step)

    def run_layers(self, hidden: Tensor, tokens: Tensor, **attention: Any) -> Tensor:
        """Turn the embeddings [1, length, hidden] of blocks of `tokens` [blocks, slots] into their states."""
        for layer in self.layers:
            hidden = layer(hidden, slots=tokens.shape[1], **attention)
        return self.norm(hidden)

    def differing_tables(self, target: Ends) -> set[str]:
        tables = super().differing_tables(target)
        if not is_copy(self.head.weight, target.frozen_head(self.vocabulary).weight):
            tables.add(HEAD)
        if self.mask_vector is not None:
            tables.add(MASK)
        return tables

    def keep_tables(self, kept: Collection[str], target: Ends) -> None:
        super().keep_tables(kept, target)
        if HEAD not in kept:
            self.head = target.frozen_head(self.vocabulary)
        if MASK not in kept:
            self.mask_vector = None

    def change_vocabulary(self, vocabulary: Tensor, target: Ends) -> None:
        head = target.frozen_head(vocabulary)
        if HEAD in own_tables(self.config):
            rows = carry_head(self.head.weight, self.vocabulary, vocabulary, target_head=target.head_weight)
            head = head.with_weight(rows)
        if self.markov_head:
            unbiased = torch.zeros(len(vocabulary), self.layout.markov_rank)
            rows = carry_rows(self.markov_head["markov_w2"].weight, self.vocabulary, vocabulary, start=unbiased)
            self.markov_head["markov_w2"] = linear_of(rows).requires_grad_()
        self.head = head
        self.vocabulary = vocabulary

    def prepare_for_inference(self) -> Self:
        self.head = self.head.prepare_for_inference()
        return super().prepare_for_inference()

    def save(self, folder: Path) -> None:
        traits = BlockTraits(self.layout.family, config=self.config, layout=self.layout)
        fields, tensors = traits.to_flat(self.saved_tensors(), self.vocabulary, self.target_config)
        own = own_tables(self.config)
        if len(self.vocabulary) < self.target_vocab_size:
            tensors["lm_head.weight"] = self.head.weight
        elif HEAD in own:
            tensors["lm_head.weight"] = self.head.weight
            if self.layout.family == "dflash":  # SGLang refuses the key beside a selector.
                fields[OWN_HEAD] = True
        if EMBEDDING in own:
            tensors["embed_tokens.weight"] = self.embedding
        if self.mask_vector is not None:
            write_mask(folder, self.layout.mask_token, self.mask_vector.to(self.runtime.dtype))
        save_flat(folder, self.config, fields, tensors=tensors, dtype=self.runtime.dtype)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        return any(re.search("dflash(?!2)|dspark", name.lower()) for name in config.get("architectures") or ())

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> BlockTraits:
        config, layout = read_layout(pretrained, target)
        return BlockTraits(layout.family, reduced=is_reduced(pretrained, target), config=config, layout=layout)

    @classmethod
    def load(cls, pretrained: Pretrained, target: Ends) -> Self:
        config, layout = cls.read_layout(pretrained, target.pretrained)
        tensors, vocabulary = read_tensors(pretrained, target.vocab_size)
        vars(config).pop(OWN_HEAD, None)  # Saving sets it anew, for the head and vocabulary that the draft has then.
        draft = cls(config, target, layout, vocabulary)
        mask = read_mask(pretrained, layout.mask_token, config.hidden_size)
        if mask is not None:
            draft.mask_vector = mask.to(target.runtime.device)
        head = tensors.pop("lm_head.weight", None)
        if head is not None:
            require(head.shape == draft.head.weight.shape, f"In {pretrained.name}, lm_head.weight is misshapen.")
            draft.head = draft.head.with_weight(head)
        draft.load_saved(tensors, pretrained)
        return draft


@dataclass(frozen=True)
class _UnrollStep:
    """Attends for blocks laid end to end in one row. Each sees itself, and its document's context before its anchor."""

    attentions: list[UnrolledAttention]
    context: list[tuple[Tensor, Tensor]]

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        context_keys, context_values = self.context[layer.index]
        return self.attentions[layer.index](layer, queries, [context_keys, keys], [context_values, values])


@dataclass(frozen=True)
class _DecodeStep:
    """Attends for one block, which follows the context in the cache."""

    step: CachedStep
    causal: list[bool]
    masks: dict[tuple[int | None, bool], Mask] = field(default_factory=dict)

    def attend(self, layer: Layer, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        keys, values = self.step.write(layer.index, keys, values)
        window = layer.window
        causal = self.causal[layer.index]
        kind = window, causal
        if kind not in self.masks:
            distance = self.step.slots[..., None] - torch.arange(self.step.span, device=keys.device)
            seen = (distance if causal else distance[:, -1:].expand_as(distance)) >= 0
            self.masks[kind] = Mask(seen & (distance < window) if window else seen)
        return masked_attention(layer, queries, keys, values=values, mask=self.masks[kind])


class BlockDrafting:
    """Drafts for one sequence. The context stays in the cache, and the next round's context overwrites the block."""

    def __init__(self, draft: Block, tokens: Sequence[int], features: Tensor) -> None:
        self.draft = draft
        self.cache = draft.caches.lend(self)
        self.length = 0
        self.anchor = tokens[-1]
        self.taps = features
        self.catch_up()

    @torch.no_grad()
    def propose(self, shape: Shape, sampler: Sampler) -> Proposal:
        self.catch_up()
        draft = self.draft
        anchor = torch.full((1,), self.anchor, device=self.taps.device)
        (states,) = self.cache.run(draft.forward_block, draft.block(anchor, shape.depth), start=[self.length])
        states = states[0, -shape.depth :, None]
        logits_at = draft.reader(states)

        def confidence_at(level: Level) -> Tensor:
            return draft.confidence(states[level.depth], level.tokens).sigmoid()

        return draft.grow(
            self.anchor,
            shape,
            sampler,
            logits_at=logits_at,
            confidence_at=confidence_at if draft.confidence_head else None,
        )

    def commit(self, tokens: Sequence[int], features: Tensor) -> None:
        self.anchor = tokens[-1]
        self.taps = torch.cat([self.taps, features])

    def catch_up(self) -> None:
        if len(self.taps):
            self.cache.run(self.draft.write_context, self.taps[None], start=[self.length])
            self.length += len(self.taps)
            self.taps = self.taps[:0]
