"""Divides the GPUs of a plan on paper between ranks and servers, and words the command that starts such a job."""

import functools
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from conf.schema import Config
from distill import require
from distill.engines.division import best_ranks, divide

NODE = 8  # GPUs.


@dataclass(frozen=True)
class Roles:
    """Says what a job's GPUs do."""

    nodes: int
    devices: int  # On each node, like `ranks`.
    ranks: int
    replicas: int
    server_devices: int  # The GPUs of each server.
    writers: int  # The servers that write replies.
    readers: int  # Those that give features while the ranks train.
    fault: str | None = None  # Why the job cannot be laid out so.

    def command(self, overrides: Sequence[str]) -> str:
        """Return the command that trains with these overrides."""
        words = shlex.join(overrides)
        if self.nodes > 1:
            return f"RANKS_PER_NODE={self.ranks} sbatch --nodes={self.nodes} launch/many_nodes.sbatch {words}"
        launcher = f"torchrun --nproc-per-node={self.ranks} --no-python " if self.ranks > 1 else ""
        return f"{launcher}draftsmith distill {words}"


def assign_roles(config: Config, devices: int, server_devices: int) -> Roles:
    """Give each of so many GPUs its role. A server of the user's own is taken to have other GPUs."""
    is_whole = devices <= NODE or not devices % NODE
    require(is_whole, f"plan.devices is {devices}; use up to {NODE}, or whole nodes of {NODE} GPUs.")
    nodes = max(1, devices // NODE)
    on_node = devices // nodes
    roles = functools.partial(Roles, nodes=nodes, devices=on_node, server_devices=server_devices)
    if config.features.mode != "engine":
        shards = config.target.shards
        require(not devices % shards, f"target.shards is {shards}, so plan.devices must be a multiple of it.")
        servers = max(1, len(config.features.urls))
        readers = servers if config.has_remote_layers else 0
        return roles(ranks=on_node, replicas=devices // shards, writers=servers, readers=readers)
    ranks = best_ranks(on_node, server_devices)
    if not ranks:  # The times are then those with enough GPUs for one server and one rank.
        fault = f"vLLM needs {server_devices} of a node's GPUs for the target, and training needs one more."
        return roles(ranks=1, replicas=nodes, writers=nodes, readers=nodes, fault=fault)
    division = divide(on_node, range(ranks), server_devices)
    writers = nodes * len(division.replies)
    return roles(ranks=ranks, replicas=nodes * ranks, writers=writers, readers=nodes * len(division.states))
