"""Trains a draft that was written for one device on many, with DDP or with FSDP2."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from distill import Batch
from distill.drafters import Drafter
from distill.objectives.loss import Loss
from distill.run import ranks
from distill.runtime.bucketed import bucketed_linears
from distill.runtime.int16 import Int16Linear
from distill.targets import Features
from train.optim import whole


class _Pass(nn.Module):
    """Wraps the draft and its loss as one forward pass, which is where DDP and FSDP2 attach."""

    def __init__(self, drafter: Drafter, loss: Loss) -> None:
        super().__init__()
        self.drafter = drafter
        self.loss = loss

    def forward(self, batch: Batch, features: Features, progress: float) -> tuple[Tensor, Tensor]:
        runtime = self.drafter.runtime
        features = Features(*(part.to(runtime.training_dtype) for part in features))
        with runtime.autocast():
            return self.loss(self.drafter, batch, features, progress)


class Parallel:
    """Averages a draft's gradients over the ranks. Build optimisers after this, since FSDP2 replaces the parameters."""

    def __init__(
        self, drafter: Drafter, loss: Loss, fsdp: bool = False, recompute: bool = False, compiles: bool = False
    ) -> None:
        self.drafter = drafter
        self.sharded = fsdp and ranks.count() > 1
        self._recompute = recompute
        self._pass: Any = _Pass(drafter, loss)
        # Shapes and the documents' lengths change with every micro-batch, so only parts that go by rows are compiled.
        by_rows = (m for name, m in drafter.named_modules() if name.endswith(".mlp") or "Norm" in type(m).__name__)
        self._compiled = {module: torch.compile(module.forward, dynamic=True) for module in by_rows if compiles}
        if compiles:
            loss.compile()
        if ranks.count() > 1:
            ranks.gather(None)  # Building the draft reads the whole corpus, which takes some ranks longer.
            for tensor in (*drafter.parameters(), *drafter.buffers()):
                dist.broadcast(tensor.data, 0)
        if self.sharded:
            from torch.distributed.fsdp import fully_shard  # Slow to import.

            self._twin = drafter.copy()
            _empty(self._twin)
            mesh = init_device_mesh(drafter.runtime.device.type, (ranks.count(),))
            for module in (*drafter.blocks(), self._pass):
                fully_shard(module, mesh=mesh)
        elif ranks.count() > 1:
            # Looking for unused parameters also keeps the buckets fixed, so a resumed job sums in the same order.
            self._pass = DistributedDataParallel(self._pass, init_sync=False, find_unused_parameters=True)

    def backward(
        self, batch: Batch, features: Features, progress: float, scale: float, last: bool
    ) -> tuple[Tensor, Tensor]:
        """Add one micro-batch's gradients, times `scale`. Return its summed loss and its acceptance counts."""
        with ExitStack() as stack:
            if isinstance(self._pass, DistributedDataParallel) and not last:
                stack.enter_context(self._pass.no_sync())
            if batch.tokens.is_cpu and self.drafter.runtime.training_dtype == torch.bfloat16 and not self._compiled:
                stack.enter_context(bucketed_linears(self.drafter))
            if self.drafter.runtime.training_precision == "int16" and not self._compiled:
                for layer in (layer for layer in self.drafter.modules() if type(layer) is nn.Linear):
                    stack.enter_context(_running(layer, Int16Linear(layer)))
            for module, compiled in self._compiled.items():
                stack.enter_context(_running(module, compiled))
            for block in self.drafter.blocks() if self._recompute else ():
                stack.enter_context(_running(block, functools.partial(checkpoint, block.forward, use_reentrant=False)))
            loss, counts = self._pass(batch, features, progress)
            (loss * scale).backward()
        return loss.detach(), counts

    @contextmanager
    def gathered(self) -> Iterator[Drafter]:
        """Yield the draft with all its weights on this device, to save or to evaluate. Every rank must call this."""
        if not self.sharded:
            yield self.drafter
            return
        for mine, shard in zip(self._twin.parameters(), self.drafter.parameters(), strict=True):
            mine.data = whole(shard.detach())
        try:
            yield self._twin
        finally:
            _empty(self._twin)


def _empty(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = torch.empty(0, device=parameter.device)


@contextmanager
def _running(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    """Replace a module's `forward` within this context only, so the draft's names and copies are unchanged."""
    module.forward = forward
    try:
        yield
    finally:
        vars(module).pop("forward", None)
