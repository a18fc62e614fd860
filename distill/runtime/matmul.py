"""Measures how fast this processor multiplies matrices by each of torch's paths."""

import functools
import platform
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from distill import UserError, digest, read_json, write_json
from distill.files import user_cache
from distill.runtime.packed import OneDnnLinear, has_onednn

_FORMAT_VERSION = 1
_CLEAR_LEAD = 1.5  # Casting to bf16 and back uses up a smaller lead.


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def products(rows: int, size: int) -> dict[str, Callable[[], object]]:
    """Return a function for each path, which multiplies [rows, size] by [size, size] on the CPU."""
    x, layer = torch.ones(rows, size), nn.Linear(size, size, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.ones(size, size), requires_grad=False)
    paths: dict[str, Callable[[], object]] = {
        "fp32": functools.partial(F.linear, x, layer.weight),
        "bf16": functools.partial(F.linear, x.bfloat16(), layer.weight.bfloat16()),
    }
    return paths | ({"fp32, oneDNN": functools.partial(OneDnnLinear(layer), x)} if has_onednn() else {})


@functools.cache
def bf16_is_faster() -> bool:
    """Return whether this CPU trains faster in bf16. The answer is stored, so that ranks and restarts agree."""
    machine = [processor(), dict(torch.cpu.get_capabilities()), torch.__version__]
    path = user_cache() / "matmul" / f"{digest(machine)}.json"
    with suppress(UserError):
        if path.exists():
            return read_json(path, _FORMAT_VERSION)["bf16_is_faster"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, waiting for a second thread would outweigh the product.
    seconds = {name: min(timeit.repeat(call, number=1, repeat=10)) for name, call in products(256, 512).items()}
    torch.set_num_threads(threads)
    is_faster = seconds["fp32"] > _CLEAR_LEAD * seconds["bf16"]
    with suppress(OSError, UserError):
        write_json(path, {"format_version": _FORMAT_VERSION, "seconds": seconds, "bf16_is_faster": is_faster})
    return is_faster
