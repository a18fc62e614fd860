"""Divides a node's GPUs between the training ranks and the servers that a job starts for a large target."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

CONCURRENCY = 256  # Requests for replies that each server gets at once.
_WEIGHTS_SHARE = 0.7  # Of a GPU's memory. The rest holds the keys and values of a large batch.
_TRAINING_SHARE = 4  # A draft's step costs about a third of the target's pass, so one GPU in four keeps up.


@dataclass(frozen=True)
class Division:
    """Lists the GPUs of each server on a node, by their numbers."""

    replies: list[list[int]]  # While the ranks wait, and hold no weights.
    states: list[list[int]]  # Beside training. It is empty if the ranks leave too few GPUs.


def divide(devices: int, training: Collection[int], per_server: int) -> Division:
    """Divide a node's `devices` among servers of `per_server` each. The ranks train on the GPUs `training`."""
    free = [number for number in range(devices) if number not in training]
    # GPUs that no rank has touched come first, in case some are left over.
    return Division(_whole_groups([*free, *sorted(training)], per_server), _whole_groups(free, per_server))


def _whole_groups(numbers: Sequence[int], size: int) -> list[list[int]]:
    return [sorted(numbers[start : start + size]) for start in range(0, len(numbers) - size + 1, size)]


def devices_per_server(weight_bytes: float, memory_bytes: float) -> int:
    """Return the fewest GPUs, a power of two, on which a server has room for the weights and a large batch."""
    devices = 1
    while weight_bytes > devices * _WEIGHTS_SHARE * memory_bytes:
        devices *= 2
    return devices


def best_ranks(devices: int, per_server: int) -> int:
    """Return the ranks on a node of so many GPUs that train fastest, or 0 if a server leaves no GPU for one."""
    least = max(1, devices // _TRAINING_SHARE)
    servers = max(1, (devices - least) // per_server)
    return max(0, devices - servers * per_server)
