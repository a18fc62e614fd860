"""Gives a CPU build of torch a strict stand-in for one CUDA device. Call `install` before anything imports torch.

Its tensors are plain tensors whose device really is cuda:0 and whose bytes are in host memory. So the product takes its
own CUDA branches, and torch applies its own rules for autocast, autograd and `.numpy()`. Each operator is checked as
CUDA would check it, counted, and run by its CPU kernel. A CUDA graph is a recorded list of operators on fixed memory.

It does not model kernels' own limits and rounding, streams and races, fragmentation, Triton or NCCL.
`torch.compile` traces as usual, and then runs the traced operators one by one.
"""

import functools
import importlib

from bench.standin import shim


@functools.cache
def install() -> None:
    shim.library()
    for name in ("operators", "cuda"):  # They import torch, which must find the shim loaded.
        importlib.import_module(f"bench.standin.{name}").register()


def is_installed() -> bool:
    return bool(install.cache_info().currsize)
