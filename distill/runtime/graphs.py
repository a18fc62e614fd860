"""Records a pass of fixed shapes once as a CUDA graph, then replays it with no Python between its kernels."""

import gc
import warnings
from collections.abc import Callable, Hashable

import torch
from torch import Tensor

from distill import log

Call = Callable[..., tuple[Tensor, ...]]


class Graphs:
    recordings = 0  # Counted across all instances, so that a timing can tell that it included one.

    def __init__(self) -> None:
        self._graphs: dict[Hashable, Call | None] = {}  # None for a pass that cannot be recorded.
        self._pool = torch.cuda.graph_pool_handle()

    def run(self, key: Hashable, call: Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        """Run `call(*inputs)` as a graph. Calls with one key must be repeatable, and differ only in input values."""
        if key not in self._graphs:
            Graphs.recordings += 1
            waits = _waits_for_device(call, inputs)  # It may depend on the shape, as in a mixture of experts.
            if waits and None not in self._graphs.values():
                log.warning("Some passes of this model read values back from the GPU, so those run without graphs.")
            self._graphs[key] = None if waits else self._record(call, [x.clone() for x in inputs])
        return (self._graphs[key] or call)(*inputs)

    def _record(self, call: Call, slots: list[Tensor]) -> Call:
        graph = torch.cuda.CUDAGraph()
        collecting = gc.isenabled()
        gc.disable()  # Freeing an old graph in the middle of a recording would spoil it.
        try:
            # Other threads go on meanwhile: NCCL's watchdog, and the one that pins the next batch.
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                outputs = call(*slots)
        finally:
            if collecting:
                gc.enable()

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            for slot, x in zip(slots, inputs, strict=True):
                slot.copy_(x)
            graph.replay()
            return tuple(x.clone() for x in outputs)  # The next replay overwrites them.

        return replay


def _waits_for_device(call: Call, inputs: tuple[Tensor, ...]) -> bool:
    call(*inputs)  # Lazy set-up may wait, and must be over before a recording.
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        mode = torch.cuda.get_sync_debug_mode()
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("called a synchronizing" in str(warning.message) for warning in caught)
