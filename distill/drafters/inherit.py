"""Starts a draft's layers from the target's own."""

from collections.abc import Sequence

import torch
from torch import nn

from distill.errors import require
from distill.pretrained import Pretrained
from distill.target import decoder_layers

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def require_copyable(target: Pretrained, first: int | None, count: int) -> None:
    if first is not None:
        kind, last = target.config.model_type, target.config.num_hidden_layers - count
        require(
            kind in _LLAMA_LIKE, f"drafter.init_layer takes a {', '.join(_LLAMA_LIKE)} target, not {kind}. Unset it."
        )
        require(0 <= first <= last, f"drafter.init_layer is {first}; for {count} layers, use a value from 0 to {last}.")


@torch.no_grad()
def copy_layers(target: Pretrained, first: int | None, layers: Sequence[nn.Module]) -> None:
    """Copy from target layer `first` on. What only one side has, such as a bias, is left."""
    if first is None:
        return
    # Loaded afresh, since the running target's weights may be packed.
    for layer, donor in zip(layers, decoder_layers(target.load().get_decoder())[first:], strict=False):
        weights = donor.state_dict()
        weights["hidden_norm.weight"] = weights["input_layernorm.weight"]
        for name, parameter in layer.named_parameters():
            if name in weights:  # EAGLE-3's attention is twice as wide, and reads the hidden state last.
                parameter[..., -weights[name].shape[-1] :] = weights[name]
