"""Counts the arithmetic and the memory traffic of an operator from the shapes of its tensors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

ALLOCATIONS = {"empty", "empty_strided", "empty_like", "new_empty", "new_empty_strided"}  # They launch no kernel.
_GATHERS = {"index", "embedding", "gather", "index_select"}
_SCATTERS = {"scatter_", "copy_", "index_put_", "index_copy_", "index_add_", "scatter_add_", "_index_put_impl_"}
_FILLS = {"zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_"}
_LEFT_FACTOR = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}


class Work(NamedTuple):
    """Describes what one kernel does."""

    flops: float
    moved: float  # Bytes read and written.
    is_attention: bool = False


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for each in value for tensor in tensors_in(each)]
    return [value] if isinstance(value, Tensor) else []


def count_work(name: str, arguments: Sequence[Any], result: Any) -> Work:
    """Count the work of the ATen operator `name`, given its positional arguments."""
    inputs = tensors_in(arguments)
    outputs = tensors_in(result)
    if name in _GATHERS:
        return Work(0, 2 * total_bytes(outputs))
    if name in _SCATTERS:
        return Work(0, 2 * total_bytes(inputs[-1:]))
    if name in _FILLS:
        return Work(0, total_bytes(outputs))
    moved = total_bytes(inputs) + total_bytes(outputs)
    if name in _LEFT_FACTOR:
        return _product(name, *inputs[_LEFT_FACTOR[name] :][:2], result=outputs[0], moved=moved)
    if "attention" in name:
        is_backward = "backward" in name
        queries, keys = inputs[1:3] if is_backward else inputs[:2]
        products = 5 if is_backward else 2
        share = 0.5 if arguments[-1] is True else 1.0  # A causal kernel skips half of the scores.
        return Work(2 * products * share * queries.numel() * keys.shape[2], moved, is_attention=True)
    return Work(0, moved)


def _product(name: str, left: Tensor, right: Tensor, *, result: Tensor, moved: float) -> Work:
    if name != "_grouped_mm":
        return Work(2 * result.numel() * left.shape[-1], moved)
    flops = 2 * left.numel() * right.shape[-1]
    if right.ndim == 3:  # Only the experts that some token chose are read. Routing is taken to be even.
        moved -= right.nbytes * math.exp(-len(left) / len(right))
    return Work(flops, moved)


def total_bytes(tensors: Sequence[Tensor]) -> int:
    """Return the bytes of some tensors. One that is expanded is read only once."""
    return sum(min(tensor.nbytes, tensor.untyped_storage().nbytes()) for tensor in tensors)
