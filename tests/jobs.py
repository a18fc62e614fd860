"""Commands in processes of their own, forked from one that has imported everything, so that they start at once."""

import gc
import multiprocessing
import os
import socket
import sys
import tempfile
import time
from pathlib import Path
from pkgutil import resolve_name
from typing import NamedTuple
from unittest import mock

import pytest
from safetensors.torch import load_file, save

from tests import shortcuts, tiny
from train.step import Trainer

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(
    [
        *("tests.jobs", "train.distill", "train.plan", "eval.report.plots", "draftsmith.cli"),
        *("distill.drafters.eagle3", "distill.drafters.block", "distill.drafters.lm", "distill.drafters.mtp"),
        *("torch.distributed.fsdp", "torch._dynamo", "peft"),
    ]
)


class Ended(NamedTuple):
    codes: list[int]
    logs: list[str]


class Fault(NamedTuple):
    """Before or after call number `call` of `function`, one rank sends itself a signal, or sleeps."""

    function: str
    call: int = 1
    signal: int = 0
    sleep: float = 0
    rank: int = 0
    after: bool = False

    def install(self):
        path, name = self.function.rsplit(".", 1)
        owner = resolve_name(path)
        calls = []
        real = getattr(owner, name)

        def faulty(*arguments, **options):
            calls.append(None)
            if len(calls) == self.call:
                time.sleep(self.sleep)
                if self.after:
                    real(*arguments, **options)
                os.kill(os.getpid(), self.signal)
            return real(*arguments, **options)

        setattr(owner, name, faulty)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def _rank(rank, environment, folder, arguments, fault, log):
    from draftsmith import cli

    gc.freeze()
    shortcuts.take(pytest.MonkeyPatch().setattr)
    os.environ.update(environment, RANK=str(rank), LOCAL_RANK=str(rank))
    os.chdir(folder)
    for stream in (1, 2):
        os.dup2(os.open(log, os.O_WRONLY | os.O_APPEND), stream)
    tiny.torch.set_num_threads(1)
    if fault and fault.rank == rank:
        fault.install()
    sys.argv = ["draftsmith", *map(str, arguments)]
    cli.main()


def run(ranks, *arguments, fault=None):
    # As under torchrun, the launcher holds the store; here on loopback alone.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = tiny.torch.distributed.TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    meeting = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(store.port), "TORCHELASTIC_USE_AGENT_STORE": "True"}
    environment = dict(os.environ, WORLD_SIZE=str(ranks), GLOO_SOCKET_IFNAME="lo", **meeting)
    with tempfile.TemporaryDirectory() as folder:
        logs = [Path(folder, str(rank)) for rank in range(ranks)]
        processes = []
        for rank, log in enumerate(logs):
            log.touch()
            processes.append(CONTEXT.Process(target=_rank, args=(rank, environment, Path.cwd(), arguments, fault, log)))
            processes[-1].start()
        for process in processes:
            process.join(120)
            process.kill()
            process.join()
        texts = [log.read_text() for log in logs]
    print(*texts, sep="\n---\n")
    return Ended([process.exitcode for process in processes], texts)


def interrupt(command, step, *arguments):
    """Run a command in this process, and press Ctrl-C before that step."""
    take = Trainer.step

    def stopping(trainer, number):
        if number == step:
            raise KeyboardInterrupt
        return take(trainer, number)

    with mock.patch.object(Trainer, "step", stopping), pytest.raises(SystemExit):
        command(*arguments)


def losses(folder):
    return [row["train/loss"] for row in tiny.read(Path(folder, "metrics.jsonl")) if "train/loss" in row]


def result(folder):
    """All of a run that should not depend on timing."""
    files = sorted(Path(folder).glob("checkpoints/*/model.safetensors"))
    return losses(folder), {path.parent.name: save(load_file(path)) for path in files}
