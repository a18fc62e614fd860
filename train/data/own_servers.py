"""Starts and stops the vLLM servers of one node, for `features.mode=engine`. Only the node's first rank does."""

import os
import shlex
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path

import torch

from conf.overrides import public_overrides
from conf.schema import ServeConfig
from distill import UserError, log
from distill.engines import engines
from distill.engines.division import Division, best_ranks, divide
from distill.engines.launch import Launch, StatesExport, Workload, find_program
from distill.engines.process import EngineFailed, Process, await_health, private_log, started
from distill.engines.supervisor import SCRATCH
from distill.run import ranks
from eval.inputs import Inputs
from train.data.feature_server import folder_name
from train.data.remote import ENGINE, SHARED_MEMORY, longest_request

REPLIES = "replies"
STATES = "states"
STATES_IN_FLIGHT = 64  # Requests that one server has from all the node's ranks: several batches of prefills.
_TYPICAL_TOKENS = 2048
_CONNECTORS = str(Path(__file__).parents[2] / "launch")  # Only a clone has that folder.
_FIXES = {
    REPLIES: "Check serve.command and serve.args. If memory ran out, raise features.devices.",
    STATES: (
        "Hidden states need vLLM 0.32 or later, and a model that gives it its layers. "
        "Without GPUs, they also need launch/vllm_cpu_connector.py, from a clone or on PYTHONPATH. "
        "Check serve.command and serve.args. If memory ran out, raise features.devices or lower data.max_prompt_tokens."
    ),
}


class OwnServers:
    """Runs one kind of server at a time: plain ones for the replies, or ones that hand over hidden states."""

    def __init__(self, inputs: Inputs, layers: Sequence[int], folder: Path) -> None:
        """`folder` gets the logs."""
        config = inputs.config
        self.inputs = inputs
        self.layers = layers
        self.folder = folder
        self.engine = engines()[ENGINE]
        # The command and flags of another engine are for serve.launch alone.
        self._serve = config.serve if config.serve.engine in (None, ENGINE) else ServeConfig()
        self._purpose: str | None = None
        self._processes: list[Process] = []
        self._held = ExitStack()

    @cached_property
    def _flags(self) -> list[str]:
        given = self.engine.passed_flags(self._serve.args)
        return self.engine.with_devices(given, self.inputs.config.features.devices or 1)

    @cached_property
    def _program(self) -> list[str]:
        try:
            return find_program(self._serve.command, self.engine.program)
        except UserError as error:
            fault = f"features.mode=engine starts vLLM on each node, and {error}"
            raise UserError(f"{fault} For a vLLM that runs elsewhere, set features.mode=server.") from None

    @cached_property
    def _division(self) -> Division:
        """Divide this node's GPUs, and refuse too many ranks. With no GPU there is one server."""
        per_server = self.engine.all_devices(self._flags)
        devices = torch.cuda.device_count()
        if not devices:
            return Division([[]], [[]])
        training = self._training_devices()
        division = divide(devices, training, per_server)
        free = devices - len(training)
        fix = self._fitting_command(devices, per_server)
        if not division.states:
            fault = f"vLLM needs {per_server} GPUs beside training, and the ranks leave {free} of a node's {devices}."
            raise UserError(f"{fault} {fix}")
        if training and free % per_server:
            log.warning("Warning: %d of this node's GPUs will idle during training. %s", free % per_server, fix)
        return division

    def _training_devices(self) -> Sequence[int]:
        device = self.inputs.runtime.device
        if device.type != "cuda":
            return ()
        return range(len(ranks.on_this_node())) if ranks.count() > 1 else [device.index or 0]

    def _fitting_command(self, devices: int, per_server: int) -> str:
        count = best_ranks(devices, per_server)
        if not count:
            return "Take a node with more GPUs, or run vLLM on another and set features.mode=server."
        nodes = len(ranks.node_leaders())
        start = ["torchrun", *([f"--nnodes={nodes}"] if nodes > 1 else []), f"--nproc-per-node={count}"]
        config = self.inputs.config
        command = shlex.join([*start, "-m", "train.distill", *public_overrides(config.overrides), *config.search_flags])
        return f"Start {count} on each node, under SLURM with RANKS_PER_NODE={count}, or else as: {command}"

    def require_startable(self) -> None:
        """Refuse a node that lacks vLLM, or the GPUs for it. Nothing is started."""
        self._program, self._division  # noqa: B018

    def command(self, states: Path | None = None) -> list[str]:
        """Return a server's command without its address: a plain one, or one that writes states to this folder."""
        config = self.inputs.config
        target = self.inputs.pretrained
        local = Path(target.name).expanduser()
        concurrency = 1 if states else config.server.concurrency
        launch = Launch(
            program=self._program,
            model=str(local.absolute()) if local.is_dir() else target.name,
            workload=Workload(target, concurrency, longest_request(target, config)),
            flags=self._flags,
            feeds_training=True,
            states=StatesExport(self.layers, states, on_cpu=not torch.cuda.device_count()) if states else None,
        )
        return self.engine.command(launch)

    def serve(self, purpose: str) -> list[str]:
        """Return the addresses of the servers for this purpose, which are started in place of any others."""
        if purpose != self._purpose:
            self.stop()
            groups = self._division.states if purpose == STATES else self._division.replies
            self._processes = [self._start(purpose, number, devices) for number, devices in enumerate(groups)]
            try:
                await_health(self._processes, self.inputs.config.serve.start_minutes)
            except EngineFailed as error:
                self.stop()
                fix = _FIXES[purpose] if error.is_refusal else "If it is only slow, raise serve.start_minutes."
                raise EngineFailed(f"{error}\n{fix}") from None
            self._purpose = purpose
        return [process.url for process in self._processes]

    def _start(self, purpose: str, number: int, devices: Sequence[int]) -> Process:
        variables = {"CUDA_VISIBLE_DEVICES": _device_names(devices)} if devices else {}
        states = None
        if purpose == STATES:
            # Its name is ours alone, and only we can read it: the states give the prompts away.
            states = Path(tempfile.mkdtemp(prefix=f"{folder_name(self.layers)}_", dir=self._room_for_states()))
            # With a connector, vLLM refuses the expandable segments that trainers often set.
            variables |= {SCRATCH: str(states), "PYTORCH_CUDA_ALLOC_CONF": ""}
            if not devices:
                variables["PYTHONPATH"] = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), _CONNECTORS]))
        command = self.command(states)
        place = f" on the GPUs {list(devices)}" if devices else ""
        log.info("Starting vLLM for the %s%s: %s", purpose, place, shlex.join(command))
        path = self.folder / f"{purpose}-{ranks.node_leaders().index(ranks.rank())}-{number}.log"
        self._held.enter_context(private_log(path))
        return self._held.enter_context(started(command, path, variables))

    def _room_for_states(self) -> Path | None:
        """Return shared memory, or None for the temporary folder if that is too small, as it is in a container."""
        target = self.inputs.pretrained
        token = len(self.layers) * target.config.hidden_size * torch.bfloat16.itemsize
        needed = STATES_IN_FLIGHT * len(self._division.states) * _TYPICAL_TOKENS * token
        return SHARED_MEMORY if SHARED_MEMORY.is_dir() and shutil.disk_usage(SHARED_MEMORY).free > needed else None

    def explain(self, error: UserError) -> UserError:
        """Return an error, with the log of a server that has crashed if one has."""
        ended = next((process for process in self._processes if process.has_ended()), None)
        return ended.failure(f"{error}\nvLLM has crashed. The same command resumes.") if ended else error

    def stop(self) -> None:
        self._purpose = None
        self._processes = []
        self._held.close()


def _device_names(devices: Sequence[int]) -> str:
    """Name some of this process's GPUs for another process. A scheduler may have given it only a part of the node's."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return ",".join(visible.split(",")[number].strip() if visible else str(number) for number in devices)
