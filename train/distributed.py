"""Trains a draft that was written for one device on many, with whole copies of it or with FSDP2.

Ranks exchange weights before a step's passes and gradients after them, and nothing in between. So one rank can give up
in the middle of a pass, as when its memory runs out, without leaving the others in a collective.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import checkpoint

from distill import Batch
from distill.drafters import Drafter, copy_draft
from distill.objectives.loss import Loss
from distill.run import ranks
from distill.runtime.mixed import gpu_forwards
from distill.targets import Features
from train.optim import whole

Forward = Callable[..., Any]


class _Shards(nn.Module):
    """Holds a draft for FSDP2, which reduces the gradients and frees the weights after this module's backward pass."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__()
        self.drafter = drafter

    def forward(self) -> Tensor:
        return torch.zeros((), device=self.drafter.runtime.device, requires_grad=True).clone()


class Parallel:
    """Averages a draft's gradients over the ranks. Build optimisers after this, since FSDP2 replaces the parameters."""

    def __init__(
        self, drafter: Drafter, loss: Loss, *, fsdp: bool = False, recompute: bool = False, compiles: bool = False
    ) -> None:
        self.drafter = drafter
        self.sharded = fsdp and ranks.count() > 1
        self._loss = loss
        self._recompute = recompute
        self._compiled = _compile_parts(drafter) if compiles else {}
        if compiles:
            loss.compile()
        if ranks.count() > 1:
            ranks.gather(None)  # Building the draft reads the whole corpus, which takes some ranks longer.
            for tensor in (*drafter.parameters(), *drafter.buffers()):
                dist.broadcast(tensor.data, 0)
        if self.sharded:
            from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard  # Slow to import.

            self._twin = copy_draft(drafter)
            _free_parameters(self._twin)
            mesh = init_device_mesh(drafter.runtime.device.type, (ranks.count(),))
            precision = MixedPrecisionPolicy(drafter.runtime.training_dtype, reduce_dtype=torch.float32)
            self._shards: Any = fully_shard(
                _Shards(drafter), mesh=mesh, reshard_after_forward=False, mp_policy=precision
            )

    @contextmanager
    def accumulating(self) -> Iterator[None]:
        """Gather any sharded weights for a step's passes, and afterwards average the gradients. All ranks must."""
        if self.sharded:
            self._shards.unshard()
        trainable = [parameter for parameter in self.drafter.parameters() if parameter.requires_grad]
        if self.sharded:
            for parameter in trainable:
                parameter.grad_dtype = torch.float32  # Sums over many micro-batches would lose too much in bf16.
        yield
        if ranks.count() > 1:
            self._average_gradients(trainable)

    def backward(self, batch: Batch, features: Features, *, progress: float, scale: float) -> tuple[Tensor, Tensor]:
        """Add one micro-batch's gradients, times `scale`. Return its summed loss and its acceptance counts."""
        runtime = self.drafter.runtime
        features = Features(*(part.to(runtime.training_dtype) for part in features))
        with ExitStack() as stack:
            stack.enter_context(replace_forwards(self._compiled or _fast_forwards(self.drafter)))
            if self._recompute:
                stack.enter_context(replace_forwards(_recomputing_forwards(self.drafter)))
            with runtime.autocast():
                loss, counts = self._loss(self.drafter, batch, features, progress)
            (loss * scale).backward()
        return loss.detach(), counts

    def _average_gradients(self, trainable: list[nn.Parameter]) -> None:
        """Average each gradient that some rank has. A rank may have had no document, or none that reached a weight."""
        is_used = ranks.highest(*(parameter.grad is not None for parameter in trainable))
        gradients = []
        for parameter in itertools.compress(trainable, is_used):
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter, dtype=torch.float32)
            gradients.append(parameter.grad)
        if self.sharded:
            self._shards().backward()
            return
        for work in [dist.all_reduce(gradient.div_(ranks.count()), async_op=True) for gradient in gradients]:
            work.wait()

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


def _fast_forwards(drafter: Drafter) -> Mapping[nn.Module, Forward]:
    runtime = drafter.runtime
    if runtime.device.type != "cpu" and runtime.training_dtype == torch.bfloat16:
        return gpu_forwards(drafter)
    return runtime.linear_forwards(drafter)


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
