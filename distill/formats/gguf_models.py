"""Translates drafts and Llama-style models to llama.cpp's metadata and tensor names."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import quote

from torch import Tensor

from distill import UserError, require
from distill.drafters import Traits
from distill.drafters.checkpoint import read_tensors, stored_tensors
from distill.drafters.tables import EMBEDDING, MASK, own_tables, read_mask
from distill.drafters.traits import GgufDraft
from distill.formats.gguf_rope import gguf_rope
from distill.formats.gguf_tokenizer import tokenizer_metadata
from distill.formats.layouts import standard_name
from distill.formats.merged import load_embedding
from distill.targets import Pretrained
from distill.targets.lora import Adapter

ADAPTERS = "adapters"
_MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3")
_OTHERWISE = "Use llama.cpp's own converter."


def is_writable(config: Any) -> bool:
    """Return whether a decoder's type and RoPE settings can be written to a GGUF file."""
    return config.model_type in _MODEL_TYPES and gguf_rope(config) is not None


@dataclass(frozen=True, kw_only=True)
class GgufModel:
    """Provides the metadata and tensors of one GGUF file."""

    architecture: str
    pretrained: Pretrained
    config: Any
    target: Pretrained
    draft: GgufDraft | None = None  # None for an ordinary language model.

    @classmethod
    def from_model(cls, pretrained: Pretrained, target: Pretrained) -> "GgufModel":
        """Describe an ordinary language model that uses the target's tokenizer."""
        config = pretrained.config
        kind = config.model_type
        require(not pretrained.base, f"{pretrained.name} is an adapter. Merge it into its base model first.")
        require(not pretrained.is_quantised, f"{pretrained.name} is quantised. {_OTHERWISE}")
        require(pretrained.whole_config is config, f"{pretrained.name} wraps its text model. {_OTHERWISE}")
        require(kind in _MODEL_TYPES, f"{pretrained.name} is a {kind}, which is not written as GGUF here. {_OTHERWISE}")
        require(not getattr(config, "sliding_window", None), f"{pretrained.name} has a sliding window. {_OTHERWISE}")
        architecture = "llama" if kind == "mistral" else kind
        return cls(architecture=architecture, pretrained=pretrained, config=config, target=target)

    @classmethod
    def from_draft(cls, pretrained: Pretrained, draft: Traits, target: Pretrained) -> "GgufModel":
        own = draft.to_gguf(pretrained, target)
        if own is None:
            return cls.from_model(pretrained, target)
        return cls(architecture=own.architecture, pretrained=pretrained, config=draft.config, target=target, draft=own)

    @property
    def head_dim(self) -> int:
        return getattr(self.config, "head_dim", None) or self.config.hidden_size // self.config.num_attention_heads

    def metadata(self) -> dict[str, Any]:
        decoder = {} if self.draft and self.draft.tensors else self._decoder_metadata()
        own = self.draft.metadata if self.draft else {}
        return decoder | own | tokenizer_metadata(self.target, self.config.vocab_size)

    def _decoder_metadata(self) -> dict[str, Any]:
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
        return {f"{self.architecture}.{key}": value for key, value in decoder.items()}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors under llama.cpp's names, one at a time, since a target may not fit in memory twice."""
        return self.draft.tensors() if self.draft and self.draft.tensors else self._decoder_tensors()

    def _decoder_tensors(self) -> Iterator[tuple[str, Tensor]]:
        stored = stored_tensors(self.pretrained)
        if self.draft:
            weights, vocabulary = read_tensors(self.pretrained, self.config.vocab_size)
            if MASK in own_tables(self.config):
                token = self.draft.metadata["tokenizer.ggml.mask_token_id"]
                weights[f"{EMBEDDING}.weight"] = self._insert_mask(weights.get(f"{EMBEDDING}.weight"), token)
            stored = iter(weights.items())
            if len(vocabulary) < self.config.vocab_size:
                yield "d2t", vocabulary  # Here it holds the target's ids themselves.
        for name, tensor in stored:
            if not name.endswith("rotary_emb.inv_freq"):
                renamed = self._translate_name(name)
                yield renamed, self._in_rope_order(renamed, tensor)
        rope = gguf_rope(self.config)
        if rope and rope.factors is not None:
            yield "rope_freqs.weight", rope.factors

    def _insert_mask(self, embedding: Tensor | None, token: int) -> Tensor:
        """Write the draft's mask vector into its embedding, or else the target's: llama.cpp reads it only there."""
        vector = read_mask(self.pretrained, token, self.config.hidden_size)
        assert vector is not None, "a draft that lists a mask vector and lacks it is refused with its config"
        table = (self._target_embedding if embedding is None else embedding).to(vector.dtype, copy=True)
        table[token] = vector
        return table

    @cached_property
    def _target_embedding(self) -> Tensor:
        return load_embedding(self.target)

    @cached_property
    def _usual_names(self) -> Any:
        import gguf  # Every command imports this file, and only an export needs the package.

        # Qwen3's names cover every layer that is written here: they are Llama's and the norms of queries and keys.
        return gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, self.config.num_hidden_layers)

    def _translate_name(self, stored: str) -> str:
        usual = self._usual_names
        own = self.draft.names if self.draft else {}
        standard = standard_name(stored.removeprefix("model."))
        if standard in own:
            return own[standard]
        module, _, kind = standard.rpartition(".")
        name = own.get(module) or usual.get_name(f"model.{module}") or usual.get_name(module)
        require(name, f"{self.pretrained.name} holds {stored}, for which llama.cpp has no place.")
        return f"{name}.{kind}"

    def _in_rope_order(self, name: str, tensor: Tensor) -> Tensor:
        """Reorder rows for RoPE: transformers pairs a head's two halves, and llama.cpp's Llama pairs neighbours."""
        if not (self.config.model_type in ("llama", "mistral") and re.search(r"attn_[qk]\.", name)):
            return tensor
        return tensor.unflatten(0, (-1, 2, self.head_dim // 2)).transpose(1, 2).flatten(0, 2)


def adapter_file(name: str) -> Path:
    """Return where an adapter's GGUF file lies within an export."""
    return Path(ADAPTERS, f"{quote(name, safe='')}.gguf")


@dataclass(frozen=True, kw_only=True)
class GgufAdapter(GgufModel):
    """Provides the file of a LoRA for the target. Its scale is folded into the second factor."""

    adapter: Adapter

    @classmethod
    def on(cls, target: Pretrained, adapter: Adapter) -> "GgufAdapter":
        base = GgufModel.from_model(target, target)
        return cls(**vars(base), adapter=adapter)

    def metadata(self) -> dict[str, Any]:
        return {"general.type": "adapter", "adapter.type": "lora", "adapter.lora.alpha": float(self.adapter.rank)}

    def tensors(self) -> Iterator[tuple[str, Tensor]]:
        for module, letter, tensor in self.adapter.factors():
            name = self._translate_name(f"{module}.weight")
            if letter == "B":
                tensor = self._in_rope_order(name, tensor.float() * self.adapter.scale).to(tensor.dtype)
            yield f"{name}.lora_{letter.lower()}", tensor
