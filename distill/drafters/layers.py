"""Builds a draft's layers: sized like the target's, or adapted with LoRA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from distill import require
from distill.targets import Pretrained
from distill.targets.pretrained import attention_sizes, layer_configs

Rope = tuple[Tensor, Tensor]


def checked_taps(taps: Sequence[int], target: Pretrained) -> tuple[int, ...]:
    """Return the taps, and refuse any that the target lacks."""
    layers = target.config.num_hidden_layers
    require(
        taps and list(taps) == sorted(set(taps)) and taps[0] >= 0 and taps[-1] < layers,
        f"The taps {list(taps)} do not fit {target.name}: they must ascend, and lie from 0 to {layers - 1}.",
    )
    return tuple(taps)


def decoder_settings(target: Any) -> dict[str, Any]:
    """Return settings for a Llama-style draft layer, with the sizes and RoPE of the target's config."""
    rope = dict(getattr(target, "rope_parameters", None) or {})
    rope = dict(rope.get("full_attention", rope))  # Gemma 3 has a setting per kind of layer.
    # The engines' drafts rotate whole heads, by one position.
    rope = {key: value for key, value in rope.items() if key != "partial_rotary_factor" and not key.startswith("mrope")}
    if rope.get("rope_type") not in ("linear", "llama3", "yarn"):  # The other kinds change with the length.
        rope = {"rope_type": "default", "rope_theta": rope.get("rope_theta", 10000.0)}
    first = layer_configs(target)[0]
    heads, kv_heads, dim = attention_sizes(first)
    return {
        "hidden_size": target.hidden_size,
        "intermediate_size": getattr(first, "intermediate_size", None) or 4 * target.hidden_size,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": dim,
        "rms_norm_eps": getattr(target, "rms_norm_eps", 1e-6),
        "max_position_embeddings": max_positions(target),
        "rope_parameters": rope,
        "tie_word_embeddings": False,
        **{name: getattr(target, name, None) for name in ("bos_token_id", "eos_token_id")},
    }


def max_positions(target: Any) -> int:
    """Return the context length for a draft's config. A recurrent target may have no limit."""
    return getattr(target, "max_position_embeddings", None) or 1 << 20


def heads(projection: Any, x: Tensor, dim: int, *, rope: Rope | None = None, norm: Any = None) -> Tensor:
    """Project x [length, inputs] to attention heads [1, heads, length, dim], normed and rotated if asked."""
    return as_heads(projection(x), dim, rope=rope, norm=norm)


def as_heads(projected: Tensor, dim: int, *, rope: Rope | None = None, norm: Any = None) -> Tensor:
    """Do what `heads` does after the projection."""
    y = projected.view(1, len(projected), -1, dim)
    y = y if norm is None else norm(y)
    return (y if rope is None else _rotate(y, rope)).transpose(1, 2)


def _rotate(y: Tensor, rope: Rope) -> Tensor:
    """Apply RoPE to y [1, length, heads, dim]. With the signs in the sines, swapping the halves is a single pass."""
    cosines, sines = (table.unsqueeze(-2) for table in rope)
    first, second = sines.chunk(2, -1)
    return (y * cosines + y.roll(y.shape[-1] // 2, -1) * torch.cat([-first, second], -1)).to(y.dtype)


def hidden_linears(draft: nn.Module) -> dict[str, nn.Linear]:
    """Return the linear layers that are not heads, by name. Muon and LoRA apply to these."""
    modules = draft.named_modules()
    return {name: module for name, module in modules if isinstance(module, nn.Linear) and "head" not in name}


def add_lora(module: nn.Module, rank: int, layers: list[str]) -> None:
    """Adapt the named linear layers in place, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

    holder = nn.ModuleDict({"draft": module})  # peft takes anything with a `config` for a transformers model.
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers), holder)


def merge_lora(module: Any) -> None:
    """Fold any adapters into their layers, in place."""
    for name, child in list(module.named_children()):
        if hasattr(child, "lora_A"):
            child.merge()
            setattr(module, name, child.get_base_layer())
        else:
            merge_lora(child)
