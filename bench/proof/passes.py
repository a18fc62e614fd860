"""Times the target's passes: with each kind of experts, at long contexts, and sharded over NCCL in a world of one."""

import functools
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from bench import standin
from bench.common import interleave
from bench.proof.base import Cells, Part, Row, Setup
from distill.runtime import Runtime
from distill.targets import Target

_LAYERS = 8
_WIDTH = 8  # Of the pass that verifies a chain of depth 7.
_CONTEXT = 500


def _time_passes(setup: Setup, target: Target, context: int) -> Cells:
    cache = target.new_cache()
    tokens = torch.randint(target.vocab_size, (1, context + _WIDTH), device=target.runtime.device)
    target.forward(cache, tokens, [0])
    calls: dict[str, Callable[[], object]] = {
        str(width): functools.partial(target.forward, cache, tokens[:, -width:], [context]) for width in (1, _WIDTH)
    }
    plain, wide = interleave(calls, setup.size(30, 1), target.runtime.clock).values()
    per_layer = 1e6 / target.config.num_hidden_layers
    return [1 / wide, per_layer * plain, per_layer * wide, wide / plain, "general" if target.is_general else "fast"]


def time_experts(setup: Setup, implementation: str | None) -> Cells:
    target = setup.target("30b", num_hidden_layers=_LAYERS)
    if implementation:
        target.decoder.set_experts_implementation(implementation)
    return _time_passes(setup, target, setup.size(_CONTEXT, 8))


def time_context(setup: Setup, context: int) -> Cells:
    return _time_passes(setup, setup.target("8b", num_hidden_layers=_LAYERS), context)


def time_shards(setup: Setup, is_sharded: bool) -> Cells:
    """Time layers of a 70B. One shard sends nothing, so this is the least that sharding costs the host."""
    pretrained = setup.pretrained("70b", num_hidden_layers=2)  # A sharded target is built on the host, which is slow.
    runtime = Runtime.choose("cuda")
    if not is_sharded:
        return _time_passes(setup, Target(pretrained, runtime), setup.size(_CONTEXT, 8))
    backend = "cpu:gloo,cuda:nccl"
    if standin.is_installed():  # It has no NCCL. The import registers a backend that does nothing.
        import torch.testing._internal.distributed.fake_pg  # noqa: F401

        backend = "fake"
    dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    try:
        return _time_passes(setup, Target(pretrained, runtime, DeviceMesh("cuda", [0])), setup.size(_CONTEXT, 8))
    finally:
        dist.destroy_process_group()


def rows(setup: Setup) -> list[Row]:
    found = []
    for kind in setup.size([None, "auto", "grouped_mm", "batched_mm"], [None, "batched_mm"]):
        found.append(Row("30b, experts", kind or "our choice", functools.partial(time_experts, setup, kind)))
    for context in setup.size([_CONTEXT, 8000, 32000], [8]):
        found.append(Row(f"8b, context of {context}", "", functools.partial(time_context, setup, context)))
    for way in ("whole", "sharded"):
        found.append(Row("70b", way, functools.partial(time_shards, setup, way == "sharded")))
    return found


_COLUMNS = [f"Passes of {_WIDTH} tokens/s", "A layer, 1 token, µs", f"A layer, {_WIDTH} tokens, µs", "Ratio", "Path"]
PART = Part("Passes through a few layers", _COLUMNS, rows, compares=True)
