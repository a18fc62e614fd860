"""Makes `torch.cuda` answer as it would with one H100."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from bench.standin.ledger import LEDGER
from bench.standin.operators import Generator
from bench.standin.shim import live_bytes, peak_bytes
from train.paper.operators import tensors_in

NAME = "Stand-in"
CAPACITY = 80 << 30
_CUDA = 1  # Among torch's types of device.
_PROPERTIES = SimpleNamespace(
    name=NAME, major=9, minor=0, total_memory=CAPACITY, memory_clock_rate=2619000, memory_bus_width=5120
)
_ANSWERS = {
    "is_available": True,
    "is_initialized": True,
    "is_bf16_supported": True,
    "device_count": 1,
    "current_device": 0,
    "_exchange_device": 0,
    "_maybe_exchange_device": 0,
    "get_device_name": NAME,
    "get_device_capability": (_PROPERTIES.major, _PROPERTIES.minor),
    "get_device_properties": _PROPERTIES,
    "get_rng_state": torch.zeros(1, dtype=torch.uint8),
    **dict.fromkeys(["_lazy_init", "set_device", "empty_cache", "graph_pool_handle"]),
    **dict.fromkeys(["set_rng_state", "manual_seed_all"]),
}


class _Graph(list[tuple[Callable[[], Any], list[Tensor]]]):
    """Holds recorded calls, each with the tensors that it writes."""

    def replay(self) -> None:
        LEDGER.counts.update(replays=1, graphed=len(self))
        for call, outputs in self:
            for output, value in zip(outputs, tensors_in(call()), strict=False):
                output.copy_(value)


class _Stream(torch.Stream):
    def is_capturing(self) -> bool:
        return LEDGER.graph is not None


@contextmanager
def _capture(graph: _Graph, **_: Any) -> Iterator[None]:
    LEDGER.counts["captures"] += 1
    LEDGER.graph = graph
    try:
        yield
    finally:
        LEDGER.graph = None


def _answering(value: object) -> Callable[..., object]:
    return lambda *_, **__: value


def _allow_storage_calls() -> None:
    """Let a storage on the device be cloned and resized, which a CPU build refuses."""
    kind: Any = UntypedStorage
    host_clone = kind.clone
    host_resize = kind.resize_

    def as_bytes(storage: UntypedStorage) -> Tensor:
        return torch.empty(0, dtype=torch.uint8, device="cuda").set_(storage)

    def clone(storage: UntypedStorage) -> UntypedStorage:
        return as_bytes(storage).clone().untyped_storage() if storage.is_cuda else host_clone(storage)

    def resize(storage: UntypedStorage, size: int) -> object:
        return torch.ops.standin.reallocate(as_bytes(storage), size) if storage.is_cuda else host_resize(storage, size)

    kind.clone = clone
    kind.resize_ = resize


def register() -> None:
    live = live_bytes()
    peak = peak_bytes()
    vars(torch.cuda).update({name: _answering(value) for name, value in _ANSWERS.items()})
    vars(torch.cuda).update(
        synchronize=lambda *_: LEDGER.wait("synchronize"),
        mem_get_info=lambda *_: (CAPACITY - live.value, CAPACITY),
        memory_allocated=lambda *_: live.value,
        memory_reserved=lambda *_: live.value,
        max_memory_allocated=lambda *_: peak.value,
        reset_peak_memory_stats=lambda *_: setattr(peak, "value", live.value),
        get_sync_debug_mode=lambda: LEDGER.warns_of_waits,
        set_sync_debug_mode=lambda mode: setattr(LEDGER, "warns_of_waits", mode),
        is_current_stream_capturing=lambda: LEDGER.graph is not None,
        CUDAGraph=_Graph,
        graph=_capture,
    )
    vars(torch).update(Generator=Generator, compile=functools.partial(torch.compile, backend="eager"))
    vars(torch.accelerator).update(current_stream=_answering(_Stream(stream_id=0, device_index=0, device_type=_CUDA)))
    _allow_storage_calls()
