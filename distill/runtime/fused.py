"""Swaps the modules of a transformers model for tuned, inference-only ones."""

import copy
from typing import Any, Self

import torch
from torch import Tensor, nn

from distill.runtime import native
from distill.runtime.attention import window_of
from distill.runtime.cache import CachedStep
from distill.runtime.packed import NativeLinear, OneDnnLinear, address, checked

# Layers that compute just what the kernel does; a draft's own class says so with `fusable = True`. Other layers,
# subclasses included, keep their own code and get packed linear layers.
_FUSABLE = ("LlamaDecoderLayer", "MistralDecoderLayer", "Qwen2DecoderLayer", "Qwen3DecoderLayer")


def use_fast_kernels(module: nn.Module, kernels: str, fuses: bool = True) -> nn.Module:
    """Return the form of `module` that runs on `kernels`. Its children are replaced in place.

    Only a module that runs on a `KVCache` can have its layers fused. Any other gets packed linear layers.
    """
    if kernels == "stock":
        return module
    if type(module) is nn.Linear:
        return NativeLinear(module) if kernels == "native" else OneDnnLinear(module)
    if kernels == "native" and fuses and _is_fusable(module):
        return FusedLayer(module)
    for name in [name for name, _ in module.named_children()]:
        setattr(module, name, use_fast_kernels(getattr(module, name), kernels, fuses))
    return module


def with_rounded_products(module: nn.Module, products: str) -> nn.Module:
    """Return a copy of `module` whose native layers multiply in bf16 or int16. It shares all other weights."""
    replaced: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    replaced |= {id(x): x.rounded(products) for x in module.modules() if isinstance(x, NativeLinear | FusedLayer)}
    return copy.deepcopy(module, replaced)


def _is_fusable(layer: Any) -> bool:
    return (
        (type(layer).__name__ in _FUSABLE or vars(type(layer)).get("fusable", False))
        and layer.mlp.config.hidden_act == "silu"
        and layer.mlp.hidden_size % native.LANES == 0
        and layer.self_attn.head_dim % native.PANEL == 0
    )


class FusedLayer(nn.Module):
    """Runs a whole decoder layer as one native call.

    Streaming the weights evicts the interpreter from the processor's caches, which makes each of a stock
    layer's fifty small operations cost many times what it would alone.
    """

    def __init__(self, layer: Any) -> None:
        super().__init__()
        attention = layer.self_attn
        mlp = layer.mlp
        self.index = attention.layer_idx
        self.dim = attention.head_dim
        self.hidden = mlp.hidden_size
        self.kv_heads = attention.k_proj.out_features // self.dim
        self.has_side = hasattr(layer, "hidden_norm")
        first, side = (layer.hidden_norm, layer.input_layernorm) if self.has_side else (layer.input_layernorm, None)
        norms = first, layer.post_attention_layernorm, side, *(getattr(attention, f"{x}_norm", None) for x in "qk")
        # These two lists own the memory that the structure points to.
        self.norms = [None if norm is None else norm.weight.detach().clone() for norm in norms]
        self.linears = [
            NativeLinear(attention.q_proj, attention.k_proj, attention.v_proj),
            NativeLinear(attention.o_proj),
            NativeLinear(mlp.gate_proj, mlp.up_proj, gated=True),
            NativeLinear(mlp.down_proj),
        ]
        self.layer = native.Layer(
            *(linear.matrix for linear in self.linears),
            *map(address, self.norms),
            *(attention.q_proj.out_features // self.dim, self.kv_heads, self.dim, window_of(attention) or 0),
            *(attention.scaling, layer.input_layernorm.variance_epsilon),
        )

    def rounded(self, products: str) -> Self:
        """Return a copy whose linear layers multiply in bf16 or int16. In bf16, it also caches keys and values so."""
        twin = copy.copy(self)
        nn.Module.__init__(twin)  # Or the two would share their hooks.
        twin.linears = [x.rounded(products) for x in self.linears]
        twin.layer = native.Layer.from_buffer_copy(self.layer)
        twin.layer.qkv, twin.layer.out, twin.layer.gate_up, twin.layer.down = (x.matrix for x in twin.linears)
        return twin

    def forward(
        self, x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: CachedStep, **others: Any
    ) -> Tensor:
        x = checked(x, self.hidden)
        side = checked(others["embedded"], self.hidden) if self.has_side else None
        cos = checked(position_embeddings[0], self.dim)
        sin = checked(position_embeddings[1], self.dim)
        keys, values = step.storage(
            self.index, self.kv_heads, self.dim, torch.bfloat16 if self.layer.qkv.bf16 else x.dtype
        )
        y = None if step.only_stores else torch.empty_like(x)
        pointers = map(address, (x, side, y, cos, sin, keys, values, step.start, step.visible))
        sizes = (*x.shape[:2], keys.shape[2], 0 if step.visible is None else step.visible.shape[1])
        native.loaded().decoder_layer(self.layer, *pointers, *sizes, torch.get_num_threads())
        return x if y is None else y
