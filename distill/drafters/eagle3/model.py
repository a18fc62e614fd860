"""Implements EAGLE-3, in which row t pairs the target's features at t with token t + 1, and predicts token t + 2."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRMSNorm, LlamaRotaryEmbedding
from transformers.models.qwen3.modeling_qwen3 import Qwen3Attention

from distill import Batch
from distill.drafters.base import HasHeadInput, Unroll
from distill.drafters.checkpoint import is_reduced, read_tensors, save_flat
from distill.drafters.eagle3.config import Eagle3Layout, Eagle3Traits, read_layout
from distill.drafters.feedback import FeedbackDrafting
from distill.drafters.layers import Rope, as_heads
from distill.drafters.tapped import TappedDrafter
from distill.runtime import IMPLEMENTATION, CachedStep, ChainAttention, JoinedInputs, Layer, in_blocks, sliding_window
from distill.runtime.joined import Projector
from distill.targets import Ends, Pretrained


class Eagle3Layer(LlamaDecoderLayer):
    """A Llama decoder layer whose attention reads the token's embedding followed by the hidden state."""

    fusable = True

    def __init__(self, config: Any) -> None:
        config.mlp_bias = getattr(config, "mlp_bias", False)
        super().__init__(config, layer_idx=0)
        if config.model_type == "qwen3":  # It norms queries and keys.
            self.self_attn = Qwen3Attention(config, layer_idx=0)
        self.hidden_norm = LlamaRMSNorm(config.hidden_size, config.rms_norm_eps)
        for name in ("q_proj", "k_proj", "v_proj"):
            outputs = getattr(self.self_attn, name).out_features
            setattr(self.self_attn, name, nn.Linear(2 * config.hidden_size, outputs, bias=config.attention_bias))

    def attention_input(self, hidden: Tensor, embedded: Tensor) -> Tensor:
        return torch.cat([self.input_layernorm(embedded), self.hidden_norm(hidden)], -1)

    def feed_forward(self, hidden: Tensor) -> Tensor:
        return hidden + self.mlp(self.post_attention_layernorm(hidden))

    def residual(self, hidden: Tensor) -> Tensor:
        return hidden

    def forward(self, hidden: Tensor, embedded: Tensor, **attention: Any) -> Tensor:
        mixed = self.self_attn(self.attention_input(hidden, embedded), attention_mask=None, **attention)[0]
        return self.feed_forward(self.residual(hidden) + mixed)


class NormedResidualLayer(Eagle3Layer):
    """Uses the normed hidden state as its residual. It is not fused, since the fused layer adds to the bare one."""

    def residual(self, hidden: Tensor) -> Tensor:
        return self.hidden_norm(hidden)


class Eagle3(TappedDrafter, HasHeadInput):
    """Drafts with one decoder layer, which reads three of the target's layers at depth 0, then its own output."""

    replays_bundles = True

    def __init__(self, config: Any, target: Ends, layout: Eagle3Layout, vocabulary: Tensor) -> None:
        super().__init__(target, layout.taps, vocabulary)
        config._attn_implementation = IMPLEMENTATION
        self.config = config
        self.layout = layout
        size = config.hidden_size
        eps = config.rms_norm_eps
        taps = len(layout.taps)
        self.midlayer = (NormedResidualLayer if layout.norm_before_residual else Eagle3Layer)(config)
        self.rope = LlamaRotaryEmbedding(config)
        self.norm = LlamaRMSNorm(size, eps)
        self.lm_head = nn.Linear(size, len(vocabulary), bias=False)
        self.input_norm = LlamaRMSNorm(taps * size, eps) if layout.norm_before_fc else None
        self.fc_norm = nn.ModuleList(LlamaRMSNorm(size, eps) for _ in range(taps if layout.fc_norm else 0))

    def norm_taps(self, taps: Tensor) -> Tensor:
        taps = taps if self.input_norm is None else self.input_norm(taps)
        if not self.fc_norm:
            return taps
        return torch.cat([norm(x) for norm, x in zip(self.fc_norm, taps.chunk(len(self.fc_norm), -1), strict=True)], -1)

    def feed_back(self, hidden: Tensor) -> Tensor:
        return self.norm(hidden) if self.layout.norm_output else hidden

    def head_input(self, states: Tensor) -> Tensor:
        return self.norm(states)

    def logits(self, states: Tensor, previous_tokens: Tensor) -> Tensor:
        return self.lm_head(self.norm(states))

    def frozen_head_weight(self) -> Tensor | None:
        return None if self.lm_head.weight.requires_grad else self.lm_head.weight

    def unroll(self, batch: Batch, features: Tensor, depth: int) -> Unroll:
        """Unroll from each anchor. Every row gives keys and values at depth 0; all other work is for anchors only."""
        layer = self.midlayer
        attention = layer.self_attn
        dim = self.config.head_dim
        chain, valid = batch.chain(depth)
        rows = batch.anchors - 1
        attend = ChainAttention(batch, kernel=self.runtime.attention, window=sliding_window(attention))
        join = JoinedInputs(
            [attention.q_proj, attention.k_proj, attention.v_proj],
            lambda tokens: layer.input_layernorm(F.embedding(tokens, self.embedding).float()),
            batch.labels,
        )

        def key_and_value(project: Projector, rope: Rope) -> list[Tensor]:
            key = as_heads(project(attention.k_proj), dim, rope=rope, norm=getattr(attention, "k_norm", None))
            return [key, as_heads(project(attention.v_proj), dim)]

        def from_taps(taps: Tensor, tokens: Tensor, positions: Tensor) -> list[Tensor]:
            hidden = self.fc(self.norm_taps(taps)).float()
            normed = layer.hidden_norm(hidden)
            return [hidden, normed, *key_and_value(join(tokens, normed), self.rope(taps, positions[None]))]

        hidden, normed, key, value = in_blocks(from_taps, features, batch.labels, batch.positions)
        hidden = hidden.index_select(0, rows)
        project = join(batch.labels[rows], normed.index_select(0, rows))
        positions = batch.positions[rows] + torch.arange(depth, device=rows.device)[:, None]
        cosines, sines = self.rope(features, positions)  # In the precision of the products, as in decoding.
        keys = [key]
        values = [value]
        states: list[Tensor] = []
        for d in range(depth):
            rope = cosines[d], sines[d]
            if d:
                hidden = self.feed_back(states[-1])
                project = join(batch.labels[chain[:, d - 1]], layer.hidden_norm(hidden))
                key, value = key_and_value(project, rope)
                keys = [*keys, key]
                values = [*values, value]
            queries = as_heads(project(attention.q_proj), dim, rope=rope, norm=getattr(attention, "q_norm", None))
            mixed = attend(Layer(0, None), queries, keys, values).squeeze(0).transpose(0, 1).flatten(1)
            states.append(layer.feed_forward(layer.residual(hidden) + attention.o_proj(mixed)))
        return Unroll(torch.stack(states, 1), valid)

    def start(self, tokens: Sequence[int], features: Tensor) -> FeedbackDrafting:
        return FeedbackDrafting(self, tokens, features)

    def from_taps(self, step: CachedStep, tokens: Tensor, taps: Tensor) -> tuple[Tensor]:
        return self._advance(step, tokens, self.fc(self.norm_taps(taps.to(self.norm.weight.dtype))))

    def from_hidden(self, step: CachedStep, tokens: Tensor, hidden: Tensor) -> tuple[Tensor]:
        return self._advance(step, tokens, self.feed_back(hidden))

    def _advance(self, step: CachedStep, tokens: Tensor, hidden: Tensor) -> tuple[Tensor]:
        embedded = F.embedding(tokens, self.embedding).to(hidden.dtype)
        rope = self.rope(hidden, step.positions)
        return (self.midlayer(hidden, embedded=embedded, position_embeddings=rope, step=step),)

    def save(self, folder: Path) -> None:
        tensors = self.saved_tensors() | {"embed_tokens.weight": self.embedding}
        traits = Eagle3Traits("eagle3", config=self.config, layout=self.layout)
        fields, tensors = traits.to_flat(tensors, self.vocabulary, self.target_config)
        save_flat(folder, self.config, fields, tensors=tensors, dtype=self.runtime.dtype)

    @classmethod
    def recognises(cls, config: dict[str, Any]) -> bool:
        names = config.get("architectures") or ()
        unnamed = names == ["LlamaForCausalLM"] and "draft_vocab_size" in config
        return unnamed or any("eagle3" in name.lower() for name in names)

    @classmethod
    def traits(cls, pretrained: Pretrained, target: Pretrained) -> Eagle3Traits:
        config, layout = read_layout(pretrained, target)
        return Eagle3Traits("eagle3", reduced=is_reduced(pretrained, target), config=config, layout=layout)

    @classmethod
    def load(cls, pretrained: Pretrained, target: Ends) -> Self:
        config, layout = read_layout(pretrained, target.pretrained)
        tensors, vocabulary = read_tensors(pretrained, target.vocab_size)
        if "lm_head.weight" not in tensors and len(vocabulary) == target.vocab_size:  # The engines take the target's.
            tensors["lm_head.weight"] = target.head_weight
        draft = cls(config, target, layout, vocabulary)
        renamed = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
        draft.load_saved(renamed, pretrained)
        return draft
