"""Parts that the feature-reading drafters share."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from transformers.models.llama.modeling_llama import rotate_half

from distill.errors import require
from distill.pretrained import Pretrained

Rope = tuple[Tensor, Tensor]


def checked_taps(taps: Sequence[int], target: Pretrained) -> tuple[int, ...]:
    layers = target.config.num_hidden_layers
    require(
        taps and list(taps) == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < layers,
        f"The taps {list(taps)} do not fit {target.name}: they must ascend, and lie from 0 to {layers - 1}.",
    )
    return tuple(taps)


def decoder_settings(target: Any) -> dict[str, Any]:
    """The sizes and RoPE of the target's config, for a Llama-style layer beside it."""
    rope = dict(getattr(target, "rope_parameters", None) or {})
    rope = dict(rope.get("full_attention", rope))  # Gemma 3 has a setting per kind of layer.
    rope.pop("partial_rotary_factor", None)  # The engines' drafts rotate whole heads.
    if rope.get("rope_type") not in ("linear", "llama3", "yarn"):  # The other kinds change with the length.
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    heads = target.num_attention_heads
    return {
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(target, "intermediate_size", None) or 4 * target.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": getattr(target, "num_key_value_heads", None) or heads,
        "head_dim": getattr(target, "head_dim", None) or target.hidden_size // heads,
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": target.max_position_embeddings,
        "rope_parameters": rope,
        "tie_word_embeddings": False,
        **{name: getattr(target, name, None) for name in ("bos_token_id", "eos_token_id")},
    }


def heads(projection: Any, x: Tensor, dim: int, rope: Rope | None = None, norm: Any = None) -> Tensor:
    """x [length, inputs] -> [1, heads, length, dim], normed and rotated if asked."""
    y = projection(x).view(1, len(x), -1, dim)
    y = (y if norm is None else norm(y)).transpose(1, 2)
    return y if rope is None else (y * rope[0] + rotate_half(y) * rope[1]).to(y.dtype)
