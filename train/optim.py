"""Builds the optimisers, Muon and AdamW, and defines the learning-rate schedule.

Muon is our own, since torch's works in bf16, which is a hundred times slower on a CPU without instructions for it.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from conf.schema import TrainConfig
from distill.drafters import Drafter, hidden_linears
from distill.run import ranks

_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
_STACK = 1 << 28  # The most weights that a GPU orthogonalises at once.


class Muon(torch.optim.Optimizer):
    """Implements `torch.optim.Muon` with `match_rms_adamw`, but orthogonalises in a `dtype` of the caller's choice."""

    def __init__(
        self,
        parameters: Iterable[Tensor],
        *,
        lr: float,
        weight_decay: float,
        dtype: torch.dtype,
        momentum: float = 0.9,
        block: int | None = None,
        library: ModuleType = torch,
    ) -> None:
        """Orthogonalise in parts of at most `block` rows, with the `matmul` and `addmm` of `library`."""
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "momentum": momentum})
        self.dtype = dtype  # torch's Muon always uses bf16, which most CPUs run a hundred times slower than fp32.
        self._block = block
        self._library = library

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """Update the matrices. Each rank orthogonalises its share of them, and sends the results to the others."""
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            shares = ranks.balance([matrix.numel() * min(matrix.shape) for matrix in parameters], ranks.count())
            owners = {index: rank for rank, share in enumerate(shares) for index in share}
            updates = dict[int, Tensor]()
            for index, parameter in enumerate(parameters):
                state = self.state[parameter]
                if not state:
                    state["momentum"] = torch.zeros_like(parameter)
                state["momentum"].lerp_(parameter.grad, 1 - group["momentum"])
                direction = whole(parameter.grad.lerp(state["momentum"], group["momentum"]).to(self.dtype))
                if owners[index] == ranks.rank():
                    updates[index] = direction
            for indices in _stacks(updates):
                directions = [updates[index] for index in indices]
                stack = torch.stack(directions) if len(indices) > 1 else directions[0]
                done = _orthogonalise_blocks(stack, self._block, self._library)
                updates.update(zip(indices, done.view(-1, *done.shape[-2:]), strict=True))
            for index, parameter in enumerate(parameters):
                update = updates.pop(index, None)
                if update is None:
                    update = torch.empty(parameter.shape, dtype=self.dtype, device=parameter.device)
                if ranks.count() > 1:
                    torch.distributed.broadcast(update, owners[index])
                update = placed_like(update, parameter) if _is_sharded(parameter) else update
                if group["weight_decay"]:
                    parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(update, alpha=-group["lr"] * 0.2 * max(parameter.shape) ** 0.5)


def _is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # DTensor is slow to import.


def whole(tensor: Any) -> Tensor:
    """Return the full tensor, gathered from all ranks if FSDP2 has sharded it."""
    return tensor.full_tensor() if _is_sharded(tensor) else tensor


def placed_like(value: Tensor, like: Any) -> Tensor:
    """Copy `value` to the device and dtype of `like`, and shard it in the same way unless it is a scalar."""
    value = value.to(like.device, like.dtype, copy=True)
    if not (_is_sharded(like) and value.ndim):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, like.device_mesh, like.placements, src_data_rank=None)


def _stacks(matrices: dict[int, Tensor]) -> Iterator[list[int]]:
    """Yield the keys of matrices to orthogonalise together. That saves launches, of which a CPU has none."""
    by_shape = defaultdict[torch.Size, list[int]](list)
    for key, matrix in matrices.items():
        by_shape[matrix.shape].append(key)
    for shape, keys in by_shape.items():
        size = 1 if matrices[keys[0]].is_cpu else max(1, _STACK // shape.numel())
        yield from (keys[first : first + size] for first in range(0, len(keys), size))


def _orthogonalise_blocks(matrix: Tensor, block: int | None, library: ModuleType) -> Tensor:
    """Cut the shorter side into parts of at most `block`, and orthogonalise each. The cost is in proportion to that."""
    side = -1 if matrix.shape[-2] > matrix.shape[-1] else -2
    parts = matrix.tensor_split(math.ceil(matrix.shape[side] / block) if block else 1, side)
    updates = [_orthogonalise(part.contiguous(), library) for part in parts]
    return torch.cat(updates, side) if len(updates) > 1 else updates[0].contiguous()


def _orthogonalise(matrix: Tensor, library: ModuleType) -> Tensor:
    """Run five steps of the Newton-Schulz iteration on a matrix, or on each of a stack."""
    a, b, c = _NEWTON_SCHULZ
    is_tall = matrix.shape[-2] > matrix.shape[-1]
    add_product = library.addmm if matrix.ndim == 2 else library.baddbmm
    x = matrix / matrix.norm(dim=(-2, -1), keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        gram = library.matmul(x.mT, x) if is_tall else library.matmul(x, x.mT)
        factor = add_product(gram, gram, gram, beta=b, alpha=c)
        x = add_product(x, x, factor, beta=a) if is_tall else add_product(x, factor, x, beta=a)
    return x


def build_optimizers(drafter: Drafter, config: TrainConfig, lr: float) -> list[torch.optim.Optimizer]:
    """Build Muon for the hidden layers' matrices and AdamW for the rest, or with `optimizer=adamw`, AdamW for all."""
    hidden = {layer.weight for layer in hidden_linears(drafter).values()} if config.optimizer == "muon" else set()
    trainable = [parameter for parameter in drafter.parameters() if parameter.requires_grad]
    matrices = [parameter for parameter in trainable if parameter in hidden]
    rest = [parameter for parameter in trainable if parameter not in hidden]
    optimizers: list[torch.optim.Optimizer] = []
    if matrices:
        muon = Muon(
            matrices,
            lr=lr,
            weight_decay=config.weight_decay,
            dtype=drafter.runtime.training_dtype,
            momentum=config.momentum,
            block=config.muon_block,
            library=drafter.runtime.matrix_library,
        )
        optimizers.append(muon)
    if rest:
        groups = [
            {"params": [p for p in rest if p.ndim >= 2], "weight_decay": config.weight_decay},
            {"params": [p for p in rest if p.ndim < 2], "weight_decay": 0.0},
        ]
        optimizers.append(torch.optim.AdamW(groups, lr, betas=(0.9, 0.95), fused=True))
    return optimizers


def lr_factor(step: int, steps: int, *, warmup: float, decay: float) -> float:
    """Return the rate's factor: linear warm-up, plateau, linear decay over the last `decay`. No step is wasted at 0."""
    return min(1.0, (step + 1) / max(1.0, warmup * steps), (steps - step) / max(1.0, decay * steps))
