"""Drafts and Llama-style models under llama.cpp's names."""

import copy
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from distill.checkpoint import read_tensors, stored_tensors
from distill.drafters.block_config import BlockLayout
from distill.drafters.eagle3_config import Eagle3Layout
from distill.drafters.fields import SLIDING
from distill.drafters.saved import Traits
from distill.errors import require
from distill.pretrained import Pretrained
from eval.serving.limits import GGUF_MODELS, has_gguf_rope
from train.formats.gguf_tokenizer import tokenizer_metadata

_NAMES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "fc": "fc",
    "input_norm": "enc.output_norm",
    "hidden_norm": "enc.output_norm",
    "markov_head.markov_w1": "markov_w1",
    "markov_head.markov_w2": "markov_w2",
    "confidence_head.proj": "conf_proj",
}
_LAYER_NAMES = {
    "input_layernorm": "attn_norm",
    "hidden_norm": "attn_norm_2",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
}
_OTHERWISE = "Use llama.cpp's own converter."


@dataclass(frozen=True)
class Model:
    architecture: str
    source: Pretrained
    config: Any
    target: Pretrained
    own: dict[str, Any]  # Metadata beyond the decoder's.

    @classmethod
    def standalone(cls, source: Pretrained, target: Pretrained) -> "Model":
        config, kind = source.config, source.config.model_type
        require(not source.base, f"{source.name} is an adapter. Merge it into its base model first.")
        require(kind in GGUF_MODELS, f"{source.name} is a {kind}, which is not written as GGUF here. {_OTHERWISE}")
        require(not getattr(config, "sliding_window", None), f"{source.name} has a sliding window. {_OTHERWISE}")
        return cls("llama" if kind == "mistral" else kind, source, config, target, {})

    @classmethod
    def of_draft(cls, source: Pretrained, draft: Traits, target: Pretrained) -> "Model":
        layout = draft.layout
        own: dict[str, Any]
        if isinstance(layout, Eagle3Layout):
            own = {name: layout.variants[name] for name in ("norm_before_residual", "norm_before_fc")}
            own |= {"target_hidden_size": target.config.hidden_size, "target_layers": list(layout.taps)}
            return cls("eagle3", source, draft.config, target, {f"eagle3.{key}": value for key, value in own.items()})
        if isinstance(layout, BlockLayout):
            own = {"target_layers": list(layout.taps), "block_size": layout.block_size}
            if layout.family == "dspark":
                own |= {"sample_from_anchor": layout.from_anchor, "has_confidence_head": layout.confidence}
            if all(layout.causal_layers(draft.config)):  # llama.cpp has one switch for all layers.
                own["attention.causal"] = True
            if window := draft.config.sliding_window:
                slides = [kind == SLIDING for kind in draft.config.layer_types]
                own |= {"attention.sliding_window": window, "attention.sliding_window_pattern": slides}
            own = {f"dflash.{key}": value for key, value in own.items()}
            return cls(
                "dflash", source, draft.config, target, own | {"tokenizer.ggml.mask_token_id": layout.mask_token}
            )
        return cls.standalone(source, target)

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def metadata(self) -> dict[str, Any]:
        config, rope = self.config, self.config.rope_parameters
        known = has_gguf_rope(config) and config.hidden_act == "silu"
        require(known, f"{self.source.name} has {rope['rope_type']} RoPE and {config.hidden_act}. {_OTHERWISE}")
        decoder = {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "feed_forward_length": config.intermediate_size,
            "vocab_size": config.vocab_size,
            "attention.head_count": config.num_attention_heads,
            "attention.head_count_kv": config.num_key_value_heads,
            **dict.fromkeys(("attention.key_length", "attention.value_length", "rope.dimension_count"), self.head_dim),
            "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
            "rope.freq_base": float(rope["rope_theta"]),
        }
        if rope["rope_type"] in ("linear", "yarn"):
            decoder |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
        if rope["rope_type"] == "yarn":
            decoder["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
        named = {f"{self.architecture}.{key}": value for key, value in decoder.items()}
        return named | self.own | tokenizer_metadata(self.target, config.vocab_size)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """One at a time, since a target may not fit in memory twice."""
        stored = stored_tensors(self.source)
        if self.own:
            weights, vocabulary = read_tensors(self.source, self.config.vocab_size)
            stored = iter(weights.items())
            if len(vocabulary) < self.config.vocab_size:
                yield "d2t", vocabulary  # Here it holds the target's ids themselves.
        for name, tensor in stored:
            if not name.endswith("rotary_emb.inv_freq"):
                renamed = self._name(name)
                rotated = self.architecture in ("llama", "eagle3") and re.search(r"attn_[qk]\.", renamed)
                yield renamed, self._interleaved(tensor) if rotated else tensor
        if self.config.rope_parameters["rope_type"] == "llama3":
            yield "rope_freqs.weight", self._rope_factors()

    def _name(self, stored: str) -> str:
        stem, _, kind = stored.removeprefix("model.").replace("midlayer.", "layers.0.").rpartition(".")
        layer = re.fullmatch(r"layers\.(\d+)\.(.+)", stem)
        name = _LAYER_NAMES.get(layer[2]) if layer else _NAMES.get(stem)
        require(name, f"{self.source.name} holds {stored}, for which llama.cpp has no place.")
        return f"blk.{layer[1]}.{name}.{kind}" if layer else f"{name}.{kind}"

    def _interleaved(self, tensor: Tensor) -> Tensor:
        """transformers rotates a head's two halves against each other, and llama.cpp's Llama its neighbouring rows."""
        return tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)

    def _rope_factors(self) -> Tensor:
        plain = copy.deepcopy(self.config)
        plain.rope_parameters = {"rope_type": "default", "rope_theta": self.config.rope_parameters["rope_theta"]}
        return torch.div(*(LlamaRotaryEmbedding(config).inv_freq for config in (plain, self.config)))
