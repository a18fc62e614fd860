"""Implements `drafter.init_layer`, which starts a new draft's layers as copies of the target's."""

from collections.abc import Sequence

import torch
from torch import nn

from distill import require
from distill.targets import Pretrained, decoder_layers

_LLAMA_LIKE = ("llama", "mistral", "qwen2", "qwen3")


def require_copyable(target: Pretrained, first: int | None, count: int) -> None:
    """Refuse a target that lacks `count` layers of a known kind from its layer `first` on. None copies nothing."""
    if first is None:
        return
    kind = target.config.model_type
    require(kind in _LLAMA_LIKE, f"drafter.init_layer takes a {', '.join(_LLAMA_LIKE)} target, not {kind}. Unset it.")
    last = target.config.num_hidden_layers - count
    require(0 <= first <= last, f"drafter.init_layer is {first}; for {count} layers, use a value from 0 to {last}.")


@torch.no_grad()
def copy_layers(target: Pretrained, first: int | None, layers: Sequence[nn.Module]) -> None:
    """Copy the target's weights into `layers`, from its layer `first` on. Skip what one side lacks, such as a bias."""
    if first is None:
        return
    donors = decoder_layers(target.load().get_decoder())  # Loaded afresh, since the running target's may be packed.
    for layer, donor in zip(layers, donors[first:], strict=False):
        weights = donor.state_dict()
        weights["hidden_norm.weight"] = weights["input_layernorm.weight"]
        for name, parameter in layer.named_parameters():
            if name in weights:  # A draft's attention may have a wider input, which ends with the hidden state.
                parameter[..., -weights[name].shape[-1] :] = weights[name]
