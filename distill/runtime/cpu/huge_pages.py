"""Allocates large tensors in huge pages, which take few page faults to fill and few TLB misses to stream."""

import contextlib
import math
import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

HUGE_PAGE = 2 << 20


def huge_zeros(shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """Return zeros that take memory only once they are used, and give it back to the system when freed."""
    count = math.prod(shape)
    size = count * dtype.itemsize
    size += -size % HUGE_PAGE if size > HUGE_PAGE // 2 else 0
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    with contextlib.suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=dtype, count=count).view(*shape)
