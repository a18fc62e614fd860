"""Swaps the modules of a transformers model for tuned, inference-only ones."""

import copy
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from distill.runtime.attention import sliding_window
from distill.runtime.cpu import compiled
from distill.runtime.cpu.compiled import COMPILED
from distill.runtime.cpu.onednn import OneDnnLinear
from distill.runtime.cpu.packed import CompiledLinear, address, contiguous_rows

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
        return CompiledLinear(module) if kernels == COMPILED else OneDnnLinear(module)
    if kernels == COMPILED and fuses and _is_fusable(module):
        return FusedLayer(module)
    # peft reads the weights of an adapter's own matrices, so only the layer that it wraps is replaced.
    for name in ["base_layer"] if hasattr(module, "base_layer") else [name for name, _ in module.named_children()]:
        setattr(module, name, use_fast_kernels(getattr(module, name), kernels, fuses))
    return module


def with_rounded_products(module: nn.Module, products: str) -> nn.Module:
    """Return a copy of `module` whose compiled layers multiply in bf16 or int16. It shares all other weights."""
    replaced: dict[int, Any] = {id(tensor): tensor for tensor in (*module.parameters(), *module.buffers())}
    replaced |= {id(x): x.rounded(products) for x in module.modules() if isinstance(x, CompiledLinear | FusedLayer)}
    return copy.deepcopy(module, replaced)


def _is_fusable(layer: Any) -> bool:
    return (
        (type(layer).__name__ in _FUSABLE or vars(type(layer)).get("fusable", False))
        and not any(hasattr(module, "base_layer") for module in layer.modules())
        and layer.mlp.config.hidden_act == "silu"
        and layer.mlp.hidden_size % compiled.LANES == 0
        and layer.self_attn.head_dim % compiled.PANEL == 0
    )


class CacheSlots(Protocol):
    """Declares what the kernel needs of a `CachedStep`, whose cache it reads and writes by itself."""

    start: Tensor
    visible: Tensor | None
    only_stores: bool
    shared: int

    def storage(self, layer: int, kv_heads: int, dim: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]: ...


class FusedLayer(nn.Module):
    """Runs a whole decoder layer as one call of the compiled kernels.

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
        self.has_side = hasattr(layer, "hidden_norm")  # EAGLE-3's attention reads an embedding beside the state.
        norms = {
            "attention_norm": layer.hidden_norm if self.has_side else layer.input_layernorm,
            "mlp_norm": layer.post_attention_layernorm,
            "side_norm": layer.input_layernorm if self.has_side else None,
            "q_norm": getattr(attention, "q_norm", None),
            "k_norm": getattr(attention, "k_norm", None),
        }
        # These two dicts own the memory that the structure points to.
        self.norms = {name: norm.weight.detach().clone() for name, norm in norms.items() if norm is not None}
        self.linears = {
            "qkv": CompiledLinear(attention.q_proj, attention.k_proj, attention.v_proj),
            "out": CompiledLinear(attention.o_proj),
            "gate_up": CompiledLinear(mlp.gate_proj, mlp.up_proj, gated=True),
            "down": CompiledLinear(mlp.down_proj),
        }
        self.layer = compiled.LayerWeights(
            **{name: linear.matrix for name, linear in self.linears.items()},
            **{name: address(weight) for name, weight in self.norms.items()},
            heads=attention.q_proj.out_features // self.dim,
            kv_heads=self.kv_heads,
            dim=self.dim,
            window=sliding_window(attention) or 0,
            scale=attention.scaling,
            eps=layer.input_layernorm.variance_epsilon,
        )

    def rounded(self, products: str) -> Self:
        """Return a copy whose linear layers multiply in bf16 or int16. In bf16, it also caches keys and values so."""
        twin = copy.copy(self)
        nn.Module.__init__(twin)  # Or the two would share their hooks.
        twin.linears = {name: linear.rounded(products) for name, linear in self.linears.items()}
        twin.layer = compiled.LayerWeights.from_buffer_copy(self.layer)
        for name, linear in twin.linears.items():
            setattr(twin.layer, name, linear.matrix)
        return twin

    def forward(
        self, x: Tensor, *, position_embeddings: tuple[Tensor, Tensor], step: CacheSlots, **others: Any
    ) -> Tensor:
        x = contiguous_rows(x, self.hidden)
        side = contiguous_rows(others["embedded"], self.hidden) if self.has_side else None
        cos = contiguous_rows(position_embeddings[0], self.dim)
        sin = contiguous_rows(position_embeddings[1], self.dim)
        dtype = torch.bfloat16 if self.layer.qkv.bf16 else x.dtype
        keys, values = step.storage(self.index, self.kv_heads, self.dim, dtype)
        y = None if step.only_stores else torch.empty_like(x)
        pointers = map(address, (x, side, y, cos, sin, keys, values, step.start, step.visible))
        rows, width, _ = x.shape
        capacity = keys.shape[2]
        tree_size = 0 if step.visible is None else step.visible.shape[1]
        compiled.require_library().decoder_layer(
            self.layer, *pointers, rows, width, capacity, tree_size, step.shared, torch.get_num_threads()
        )
        return x if y is None else y
