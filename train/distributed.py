"""Trains a draft that was written for one device on many, with DDP or with FSDP2."""

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from distill import Batch
from distill.drafters import Drafter, copy_draft
from distill.objectives.loss import Loss
from distill.run import ranks
from distill.targets import Features
from train.optim import whole

Forward = Callable[..., Any]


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
        self, drafter: Drafter, loss: Loss, *, fsdp: bool = False, recompute: bool = False, compiles: bool = False
    ) -> None:
        self.drafter = drafter
        self.sharded = fsdp and ranks.count() > 1
        self._recompute = recompute
        self._pass: Any = _Pass(drafter, loss)
        self._compiled = _compile_parts(drafter) if compiles else {}
        if compiles:
            loss.compile()
        if ranks.count() > 1:
            ranks.gather(None)  # Building the draft reads the whole corpus, which takes some ranks longer.
            for tensor in (*drafter.parameters(), *drafter.buffers()):
                dist.broadcast(tensor.data, 0)
        if self.sharded:
            from torch.distributed.fsdp import fully_shard  # Slow to import.

            self._twin = copy_draft(drafter)
            _free_parameters(self._twin)
            mesh = init_device_mesh(drafter.runtime.device.type, (ranks.count(),))
            for module in (*drafter.blocks(), self._pass):
                fully_shard(module, mesh=mesh)
        elif ranks.count() > 1:
            # Looking for unused parameters also keeps the buckets fixed, so a resumed job sums in the same order.
            self._pass = DistributedDataParallel(self._pass, init_sync=False, find_unused_parameters=True)

    def backward(
        self, batch: Batch, features: Features, *, progress: float, scale: float, last: bool
    ) -> tuple[Tensor, Tensor]:
        """Add one micro-batch's gradients, times `scale`. Return its summed loss and its acceptance counts."""
        with ExitStack() as stack:
            if isinstance(self._pass, DistributedDataParallel) and not last:
                stack.enter_context(self._pass.no_sync())
            stack.enter_context(replace_forwards(self._compiled or self.drafter.runtime.linear_forwards(self.drafter)))
            if self._recompute:
                stack.enter_context(replace_forwards(_recomputing_forwards(self.drafter)))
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
            _free_parameters(self._twin)


def _free_parameters(module: nn.Module) -> None:
    for parameter in module.parameters():
        parameter.data = torch.empty(0, device=parameter.device)


def _compile_parts(drafter: Drafter) -> dict[nn.Module, Forward]:
    """Compile the MLPs and the norms. They go by rows, while the shapes of all else change with every micro-batch."""
    parts = (part for name, part in drafter.named_modules() if name.endswith(".mlp") or "Norm" in type(part).__name__)
    return {part: torch.compile(part.forward, dynamic=True) for part in parts}


def _recomputing_forwards(drafter: Drafter) -> dict[nn.Module, Forward]:
    return {block: functools.partial(checkpoint, block.forward, use_reentrant=False) for block in drafter.blocks()}


@contextmanager
def replace_forwards(forwards: Mapping[nn.Module, Forward]) -> Iterator[None]:
    """Replace each module's `forward` within this context only, so the draft's names and copies are unchanged."""
    for module, forward in forwards.items():
        module.forward = forward
    try:
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
