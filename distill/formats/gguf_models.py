"""Translates drafts and Llama-style models to llama.cpp's metadata and tensor names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from distill import UserError, require
from distill.drafters import Traits, read_tensors, shipped_families, stored_tensors
from distill.drafters.tables import EMBEDDING, MASK, own_tables, read_mask
from distill.formats.gguf_rope import gguf_rope
from distill.formats.gguf_tokenizer import tokenizer_metadata
from distill.targets import Pretrained
from distill.targets.ends import load_ends

GGUF_MODELS = ("llama", "mistral", "qwen2", "qwen3")
_OTHERWISE = "Use llama.cpp's own converter."


def has_gguf_rope(config: Any) -> bool:
    """Return whether a model's RoPE settings can be written to a GGUF file."""
    return gguf_rope(config) is not None


@dataclass(frozen=True)
class Model:
    """Provides the metadata and tensors of one GGUF file."""

    architecture: str
    pretrained: Pretrained
    config: Any
    target: Pretrained
    own: dict[str, Any]  # Metadata beyond the decoder's.
    draft: Traits | None = None  # Knows the names of the tensors that a plain decoder lacks.

    @classmethod
    def standalone(cls, pretrained: Pretrained, target: Pretrained) -> "Model":
        config = pretrained.config
        kind = pretrained.config.model_type
        require(not pretrained.base, f"{pretrained.name} is an adapter. Merge it into its base model first.")
        require(not pretrained.is_quantised, f"{pretrained.name} is quantised. {_OTHERWISE}")
        require(pretrained.whole_config is config, f"{pretrained.name} wraps its text model. {_OTHERWISE}")
        require(kind in GGUF_MODELS, f"{pretrained.name} is a {kind}, which is not written as GGUF here. {_OTHERWISE}")
        require(not getattr(config, "sliding_window", None), f"{pretrained.name} has a sliding window. {_OTHERWISE}")
        return cls("llama" if kind == "mistral" else kind, pretrained, config, target, {})

    @classmethod
    def of_draft(cls, pretrained: Pretrained, draft: Traits, target: Pretrained) -> "Model":
        if draft.native:
            architecture, metadata, _ = draft.gguf_contents(pretrained)
            return _Native(architecture, pretrained, draft.config, target, metadata, draft)
        own = draft.gguf_metadata(target)
        return (
            cls(own[0], pretrained, draft.config, target, own[1], draft) if own else cls.standalone(pretrained, target)
        )

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def metadata(self) -> dict[str, Any]:
        config = self.config
        rope = gguf_rope(config)
        if rope is None or config.hidden_act != "silu":
            kind = config.rope_parameters["rope_type"]
            raise UserError(f"{self.pretrained.name} has {kind} RoPE and {config.hidden_act}. {_OTHERWISE}")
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
            **rope.metadata,
        }
        named = {f"{self.architecture}.{key}": value for key, value in decoder.items()}
        return named | self.own | tokenizer_metadata(self.target, config.vocab_size)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors under llama.cpp's names, one at a time, since a target may not fit in memory twice."""
        import gguf  # Every command imports this file, and only an export needs the package.

        # Qwen3's names cover every layer that is written here: they are Llama's and the norms of queries and keys.
        usual = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, self.config.num_hidden_layers)
        stored = stored_tensors(self.pretrained)
        if self.own:
            weights, vocabulary = read_tensors(self.pretrained, self.config.vocab_size)
            if MASK in own_tables(self.config):
                weights[f"{EMBEDDING}.weight"] = self._with_mask(weights.get(f"{EMBEDDING}.weight"))
            stored = iter(weights.items())
            if len(vocabulary) < self.config.vocab_size:
                yield "d2t", vocabulary  # Here it holds the target's ids themselves.
        for name, tensor in stored:
            if not name.endswith("rotary_emb.inv_freq"):
                renamed = self._name(name, usual)
                rotated = self.config.model_type in ("llama", "mistral") and re.search(r"attn_[qk]\.", renamed)
                yield renamed, self._interleaved(tensor) if rotated else tensor
        if (rope := gguf_rope(self.config)) and rope.factors is not None:
            yield "rope_freqs.weight", rope.factors

    def _with_mask(self, embedding: Tensor | None) -> Tensor:
        """Write the draft's mask vector into its embedding, or else the target's: llama.cpp reads it only there."""
        token = self.own["tokenizer.ggml.mask_token_id"]
        vector = read_mask(self.pretrained, token, self.config.hidden_size)
        assert vector is not None, "a draft that lists a mask vector and lacks it is refused with its config"
        table = (self._target_embedding if embedding is None else embedding).to(vector.dtype, copy=True)
        table[token] = vector
        return table

    @cached_property
    def _target_embedding(self) -> Tensor:
        if self.target.base:
            return self.target.load().get_input_embeddings().weight.detach()
        return load_ends(self.target, torch.float32, torch.device("cpu"))[0].weight.detach()

    def _name(self, stored: str, usual: Any) -> str:
        draft = self.draft or (shipped_families()[self.architecture][1] if self.own else Traits(self.architecture))
        standard = draft.standard_name(stored.removeprefix("model."))
        if whole := draft.gguf_name(standard):
            return whole
        module, _, kind = standard.rpartition(".")
        name = draft.gguf_names.get(module) or usual.get_name(f"model.{module}") or usual.get_name(module)
        require(name, f"{self.pretrained.name} holds {stored}, for which llama.cpp has no place.")
        return f"{name}.{kind}"

    def _interleaved(self, tensor: Tensor) -> Tensor:
        """Reorder rows for RoPE: transformers pairs a head's two halves, and llama.cpp's Llama pairs neighbours."""
        return tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)


class _Native(Model):
    """Provides a part of the target's own architecture, which its family translates in full."""

    draft: Traits

    def metadata(self) -> dict[str, Any]:
        return self.own | tokenizer_metadata(self.target, self.config.vocab_size)

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self.draft.gguf_contents(self.pretrained)[2]
