"""Measures how fast this processor multiplies matrices by each path."""

import functools
import math
import platform
import timeit
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

from distill import UserError, digest, read_json, write_json
from distill.files import FORMAT_VERSION, user_cache
from distill.runtime.cpu.int16 import Rounded
from distill.runtime.cpu.onednn import OneDnnLinear, has_onednn

_LEADS = {"bf16": 1.5, "int16": 1.15}  # Rounding the operands uses up a smaller lead over fp32.


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    return next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())


def products(rows: int, size: int, has_int16: bool = False) -> dict[str, Callable[[], object]]:
    """Return a function for each path, which multiplies [rows, size] by [size, size] on the CPU."""
    x = torch.ones(rows, size)
    layer = nn.Linear(size, size, bias=False, device="meta")
    layer.weight = nn.Parameter(torch.ones(size, size), requires_grad=False)
    paths: dict[str, Callable[[], object]] = {
        "fp32": functools.partial(F.linear, x, layer.weight),
        "bf16": functools.partial(F.linear, x.bfloat16(), layer.weight.bfloat16()),
    }
    if has_int16:
        paths["int16"] = functools.partial(Rounded(x).times, Rounded(layer.weight))
    if has_onednn():
        paths["fp32, oneDNN"] = functools.partial(OneDnnLinear(layer), x)
    return paths


@functools.cache
def fastest_products(has_int16: bool) -> str | None:
    """Return bf16 or int16 if this CPU trains faster in it. The answer is stored, so that ranks and restarts agree."""
    machine = [processor(), dict(torch.cpu.get_capabilities()), torch.__version__, has_int16]
    path = user_cache() / "matmul" / f"{digest(machine)}.json"
    with suppress(UserError):
        if path.exists():
            return read_json(path, FORMAT_VERSION)["fastest"]
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # On a busy machine, waiting for a second thread would outweigh the product.
    calls = products(256, 512, has_int16)
    trials = [{name: timeit.timeit(call, number=1) for name, call in calls.items()} for _ in range(10)]
    torch.set_num_threads(threads)
    seconds = {name: min(trial[name] for trial in trials) for name in calls}
    faster = (name for name, lead in _LEADS.items() if seconds["fp32"] > lead * seconds.get(name, math.inf))
    fastest = next(faster, None)
    with suppress(OSError, UserError):
        write_json(path, {"format_version": FORMAT_VERSION, "seconds": seconds, "fastest": fastest})
    return fastest
