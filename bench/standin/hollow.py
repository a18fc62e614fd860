"""Makes the stand-in's large tensors hollow: they get their shapes and address space, but no values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bench.standin.operators import compute, map_tensors
from train.paper.operators import ALLOCATIONS, tensors_in

_SMALL = 200_000  # A tensor of at most this many elements has values.
_shapes: dict[str, Any] = {}  # Each call's results on the meta device, whose kernels are slow.


def hollow(op: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Compute an operator if its tensors are small, and otherwise only allocate its results."""
    given = tensors_in([args, list(kwargs.values())])
    if not given:
        is_large = args and isinstance(args[0], list) and torch.Size(args[0]).numel() > _SMALL
        if is_large and name not in ALLOCATIONS:
            return torch.empty(args[0], dtype=kwargs.get("dtype"))
        return compute(op, name, *args, **kwargs)
    if max(each.numel() for each in given) <= _SMALL and not _may_grow(op, name, given):
        return compute(op, name, *args, **kwargs)
    if op._schema.is_mutable:
        return kwargs.get("out", args[0]) if op._schema.returns else None
    key = repr([op, map_tensors(lambda each: (each.shape, each.stride(), each.dtype), [args, list(kwargs.items())])])
    if key not in _shapes:
        options = kwargs | {"device": "meta"} if "device" in kwargs else kwargs
        _shapes[key] = op(*map_tensors(_on_meta, args), **options)
    return map_tensors(_allocate, _shapes[key])


def _may_grow(op: Any, name: str, given: list[Tensor]) -> bool:
    """Return whether small tensors may give a large one, or take long."""
    if torch.Tag.pointwise in op.tags and len(given) > 1 and given[0].shape != given[1].shape:
        return math.prod(np.broadcast_shapes(*(each.shape for each in given))) > _SMALL
    return name in ("mm", "bmm", "embedding") or "attention" in name


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _allocate(like: Tensor) -> Tensor:
    tensor = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype)
    return tensor.zero_() if tensor.numel() <= _SMALL else tensor
