"""Describes a model's RoPE to llama.cpp, so that it turns and scales each channel as transformers does."""

import copy
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

_STATIC_KINDS = ("default", "linear", "yarn", "llama3")  # The others change with the length.
_SCALING_KEYS = ("rope_type", "rope_theta", "factor", "original_max_position_embeddings")
_WITHOUT_FACTORS = {"Qwen2ForCausalLM", "Qwen3ForCausalLM"}  # llama.cpp loads no rope_freqs tensor for these.


@dataclass(frozen=True)
class GgufRope:
    metadata: dict[str, Any] = field(default_factory=dict)
    factors: Tensor | None = None  # [head size / 2]: what each plain frequency is divided by.


def gguf_rope(config: Any) -> GgufRope | None:
    """Return a config's RoPE in llama.cpp's terms, or None if it has none for it.

    llama.cpp ignores most of YaRN's settings. Where those matter, the frequencies themselves are given.
    """
    settings = getattr(config, "rope_parameters", None) or {}
    kind = settings.get("rope_type")
    if kind not in _STATIC_KINDS:
        return None
    metadata: dict[str, Any] = {"rope.freq_base": float(settings["rope_theta"])}
    if kind == "default":
        return GgufRope(metadata)
    wanted = _rotation(config, settings)
    if kind != "llama3" and settings.get("factor"):
        built_in = _rotation(config, {key: settings[key] for key in _SCALING_KEYS if key in settings})
        if torch.equal(built_in.inv_freq, wanted.inv_freq):
            return GgufRope(metadata | _scaling(settings) | _magnitude(wanted, built_in))
    if _WITHOUT_FACTORS.intersection(config.architectures or ()):
        return None
    plain = _rotation(config, {"rope_type": "default", "rope_theta": settings["rope_theta"]})
    return GgufRope(metadata | _magnitude(wanted, plain), plain.inv_freq / wanted.inv_freq)


def _rotation(config: Any, settings: dict[str, Any]) -> Any:
    config = copy.deepcopy(config)
    config.rope_parameters = dict(settings)
    return LlamaRotaryEmbedding(config)


def _scaling(settings: dict[str, Any]) -> dict[str, Any]:
    metadata = {"rope.scaling.type": settings["rope_type"], "rope.scaling.factor": float(settings["factor"])}
    if settings["rope_type"] == "yarn":
        metadata["rope.scaling.original_context_length"] = settings["original_max_position_embeddings"]
    return metadata


def _magnitude(wanted: Any, given: Any) -> dict[str, float]:
    """Return the metadata that scales queries and keys as in `wanted`, where llama.cpp would as in `given`."""
    ratio = float(wanted.attention_scaling / given.attention_scaling)
    return {} if ratio == 1 else {"rope.scaling.attn_factor": ratio}
