"""Coordinates the processes of one job under torchrun. With a single process, all of this does nothing.

A replica is one copy of the target: a rank, or the `target.shards` ranks that hold it together and so must make the
same calls to it. Work is shared among replicas, and rank 0 writes the run folder.

Stages wait in a second gloo group, so the default group can have a short time-out, which finds a lost node.
"""

import os
import socket
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from distill import UserError, first_line, require

T = TypeVar("T")

_PATIENCE = timedelta(days=20)


class _Place(NamedTuple):
    host: str = ""
    node: str | None = None  # torchrun's number for it, since one host can run several.


@dataclass
class _Groups:
    patient: Any = None  # For waiting on work of unknown length, which would time out in the default group.
    shards: DeviceMesh | None = None  # This rank's replica, if that is more than one rank.
    places: Sequence[_Place] = ()  # Of each rank.


_groups = _Groups()


def count() -> int:
    return dist.get_world_size() if dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_main() -> bool:
    return rank() == 0


def target_mesh() -> DeviceMesh | None:
    return _groups.shards


def replicas() -> int:
    return count() // _shards()


def replica() -> int:
    return rank() // _shards()


def leads_replica() -> bool:
    return rank() % _shards() == 0


def _shards() -> int:
    return 1 if _groups.shards is None else _groups.shards.size()


def _places() -> Sequence[_Place]:
    return _groups.places or [_Place()] * count()


def on_this_node() -> list[int]:
    """Return the ranks that share this one's node and its GPUs. The first of them leads the node."""
    places = _places()
    return [number for number, place in enumerate(places) if place == places[rank()]]


def node_leaders() -> list[int]:
    places = _places()
    return sorted({places.index(place) for place in places})


def host() -> str:
    """Return a name that the ranks on one machine share."""
    return _places()[rank()].host


def share(items: Sequence[T]) -> Sequence[T]:
    """Return the items that this replica works on, when they are dealt to the replicas in turn."""
    return items[replica() :: replicas()]


def balance(costs: Sequence[int], count: int) -> list[list[int]]:
    """Share out items, the costliest first, each to the least loaded of `count` ranks. Return each rank's indices."""
    loads = [0] * count
    shares = [list[int]() for _ in range(count)]
    for index in sorted(range(len(costs)), key=lambda index: -costs[index]):
        lightest = loads.index(min(loads))
        loads[lightest] += costs[index]
        shares[lightest].append(index)
    return [sorted(share) for share in shares]


def gather(value: T) -> list[T]:
    """Collect every rank's value on all ranks, however long the last one takes."""
    values: list[Any] = [value] * count()
    if count() > 1:
        dist.all_gather_object(values, value, group=_groups.patient)
    return values


def concatenate(part: Sequence[T]) -> list[T]:
    """Concatenate the replicas' parts on every rank, in the replicas' order. This does not undo `share`."""
    return [item for items in gather(part if leads_replica() else ()) for item in items]


def on_main(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 while the others wait. All ranks get its result, or its `UserError`."""
    return _run_if(is_main(), work)


def on_first_replica(work: Callable[[], T]) -> T:
    """Run `work` that needs the target on the first replica. All ranks get rank 0's result, or its `UserError`."""
    return _run_if(replica() == 0, work)


def on_chosen(is_chosen: bool, work: Callable[[], T]) -> dict[int, T]:
    """Run `work` on the chosen ranks at once. All ranks get their results by rank, or the first `UserError`."""
    try:
        outcome: dict[int, T] | UserError = {rank(): work()} if is_chosen else {}
    except UserError as error:
        outcome = error
    results = dict[int, T]()
    for each in gather(outcome):
        if isinstance(each, UserError):
            raise each
        results |= each
    return results


def _run_if(chosen: bool, work: Callable[[], T]) -> T:
    if count() == 1:
        return work()
    try:
        outcome: list[Any] = [work() if chosen else None]
    except UserError as error:
        outcome = [error]
    dist.broadcast_object_list(outcome, 0, group=_groups.patient)
    if isinstance(outcome[0], UserError):
        raise outcome[0]
    return outcome[0]


def highest(*values: float) -> list[float]:
    """Return the maximum of each value over the ranks. Unlike `gather`, this waits only for a step's time-out."""
    tensor = torch.tensor(values, dtype=torch.float64)
    if count() > 1:
        dist.all_reduce(tensor, dist.ReduceOp.MAX)
    return tensor.tolist()


def sum_over_replicas(tensor: torch.Tensor) -> torch.Tensor:
    if count() > 1:
        dist.all_reduce(tensor)
    return tensor / _shards()


def connect(shards: int, device: str, timeout_minutes: float) -> None:
    """Set up the process groups from torchrun's variables. Later jobs of a multirun reuse them."""
    size = int(os.environ.get("WORLD_SIZE", 1))
    require(size % shards == 0, f"target.shards is {shards}; run under torchrun with a multiple of that, not {size}.")
    if size == 1:
        return
    require(":" not in device, f"Each rank takes its own GPU. Set runtime.device=auto, not {device}.")
    on_gpu = device != "cpu" and torch.cuda.is_available()
    timeout = timedelta(minutes=timeout_minutes)
    if not dist.is_initialized():
        missing = ", ".join(name for name in ("RANK", "MASTER_ADDR", "MASTER_PORT") if name not in os.environ)
        require(not missing, f"WORLD_SIZE is {size}, but {missing} is unset. Use torchrun, or unset WORLD_SIZE.")
        if on_gpu:
            local = int(os.environ.get("LOCAL_RANK", 0))
            found = torch.cuda.device_count()
            require(local < found, f"This node has {found} GPUs, and more ranks. Lower --nproc-per-node.")
            torch.cuda.set_device(local)
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpu else "gloo", timeout=timeout)
        _groups.patient = dist.new_group(backend="gloo", timeout=_PATIENCE)
        if on_gpu:  # NCCL connects on first use, which would be hours in, after the replies.
            dist.all_reduce(torch.zeros(1, device="cuda"))
    _groups.places = gather(_Place(socket.gethostname(), os.environ.get("GROUP_RANK")))
    _groups.shards = None
    if shards > 1:  # A mesh would make its own groups, with torch's default time-out.
        own, _ = dist.new_subgroups(shards, timeout=timeout)
        _groups.shards = DeviceMesh.from_group(own, "cuda" if on_gpu else "cpu", mesh_dim_names=("shard",))


@contextmanager
def lost_ranks() -> Iterator[None]:
    """Turn a failure of communication between ranks inside the block into a `UserError`."""
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        raise UserError(
            f"Another rank stopped or does not answer; its own log says why. The same command resumes. "
            # NCCL names the cause in its last lines, and the fault may well be this rank's own.
            f"({str(error).strip() if isinstance(error, dist.DistBackendError) else first_line(error)[:200]})"
        ) from None


def leave() -> None:
    """Destroy the process groups. Call it only after success: with a rank missing, it could hang."""
    if dist.is_initialized():
        gather(None)
        dist.destroy_process_group()
        _groups.patient = _groups.shards = None
        _groups.places = ()
