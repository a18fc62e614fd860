"""Builds a draft's layers: sized like the target's, copied from the target's, or adapted with LoRA."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import rotate_half

from distill import require
from distill.targets import Pretrained, decoder_layers
from distill.targets.pretrained import attention_sizes, layer_configs

Rope = tuple[Tensor, Tensor]
_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def checked_taps(taps: Sequence[int], target: Pretrained) -> tuple[int, ...]:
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
        "max_position_embeddings": context_of(target),
        "rope_parameters": rope,
        "tie_word_embeddings": False,
        **{name: getattr(target, name, None) for name in ("bos_token_id", "eos_token_id")},
    }


def context_of(target: Any) -> int:
    """Return the context length for a draft's config. A recurrent target may have no limit."""
    return getattr(target, "max_position_embeddings", None) or 1 << 20


def heads(projection: Any, x: Tensor, dim: int, rope: Rope | None = None, norm: Any = None) -> Tensor:
    """Project x [length, inputs] to attention heads [1, heads, length, dim], normed and rotated if asked."""
    y = projection(x).view(1, len(x), -1, dim)
    y = (y if norm is None else norm(y)).transpose(1, 2)
    return y if rope is None else (y * rope[0] + rotate_half(y) * rope[1]).to(y.dtype)


def require_copyable(target: Pretrained, first: int | None, count: int) -> None:
    if first is not None:
        kind = target.config.model_type
        last = target.config.num_hidden_layers - count
        known = ", ".join(_LLAMA_LIKE)
        require(kind in _LLAMA_LIKE, f"drafter.init_layer takes a {known} target, not {kind}. Unset it.")
        require(0 <= first <= last, f"drafter.init_layer is {first}; for {count} layers, use a value from 0 to {last}.")


@torch.no_grad()
def copy_layers(target: Pretrained, first: int | None, layers: Sequence[nn.Module]) -> None:
    """Copy the target's weights into `layers`, from its layer `first` on. Skip what one side lacks, such as a bias."""
    if first is None:
        return
    # Loaded afresh, since the running target's weights may be packed.
    for layer, donor in zip(layers, decoder_layers(target.load().get_decoder())[first:], strict=False):
        weights = donor.state_dict()
        weights["hidden_norm.weight"] = weights["input_layernorm.weight"]
        for name, parameter in layer.named_parameters():
            if name in weights:  # A draft's attention may have a wider input, which ends with the hidden state.
                parameter[..., -weights[name].shape[-1] :] = weights[name]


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
