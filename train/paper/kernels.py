"""Gives the meta device what a GPU has and it lacks: autocast, and attention as a single kernel."""

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

_aten = torch.ops.aten
_casts = WeakTensorKeyDictionary()  # Autocast keeps a weight's cast until it ends.


@contextmanager
def autocast() -> Iterator[None]:
    """Multiply in bf16. The CPU's switch serves, since a pass that is computed again restores that one."""
    try:
        with torch.autocast("cpu", torch.bfloat16):
            yield
    finally:
        if not torch.is_autocast_enabled("cpu"):
            _casts.clear()


@contextmanager
def gpu_kernels() -> Iterator[None]:
    """Within the block, run these operators on the meta device as CUDA would."""
    library = torch.library.Library("aten", "IMPL")
    kernels = {
        "linear": functools.partial(_product, _aten.linear.default),
        "matmul": _matmul,
        "einsum": functools.partial(_product, _aten.einsum.default),
        "scaled_dot_product_attention": _attention,
    }
    with warnings.catch_warnings(action="ignore"):  # That they replace torch's own.
        for name, kernel in kernels.items():
            library.impl(name, kernel, "AutogradMeta")
    try:
        yield
    finally:
        library._destroy()


def _lowered(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_lowered, value))
    if not (isinstance(value, Tensor) and value.dtype == torch.float32 and torch.is_autocast_enabled("cpu")):
        return value
    if not (value.is_leaf and value.requires_grad and torch.is_grad_enabled()):
        return value.bfloat16()
    if value not in _casts:
        _casts[value] = value.bfloat16()
    return _casts[value]


def _product(operator: Any, *arguments: Any, **options: Any) -> Tensor:
    return operator._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *map(_lowered, arguments), **options)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    return _product(_aten.matmul.default, left, right)


def _attention(*arguments: Any, **options: Any) -> Tensor:
    return fused_attention(*map(_lowered, arguments), **options)


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attend as a GPU does, in one kernel that keeps no scores. The CPU's kernel has the same shapes."""
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, -torch.inf)
    options = {"attn_mask": attn_mask, "dropout_p": dropout_p, "is_causal": is_causal, "scale": scale}
    has_one_size = query.shape[-1] == value.shape[-1]
    if not query.is_meta and (dropout_p or not has_one_size):  # It cannot compute the values of these.
        return _aten._scaled_dot_product_attention_math(query, key, value, enable_gqa=enable_gqa, **options)[0]
    mixed = _aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, **options)[0]
    return mixed if has_one_size else mixed[..., : value.shape[-1]]
