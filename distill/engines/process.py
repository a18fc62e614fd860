"""Runs an engine's server as a child process on loopback, and stops it however this process ends."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import urllib3

from distill import UserError, printable, write_text
from distill.engines import supervisor

_HOST = "127.0.0.1"
_LOG_LINES = 20
_EXIT_SECONDS = 1  # A request fails a moment before the server's end can be seen.
_EXCEPTION = re.compile(r"^(?!.*(WARNING|INFO)).*\w(Error|Exception): ")
# vLLM and SGLang would find their own address by way of a public one.
_QUIET = {"VLLM_HOST_IP": _HOST, "SGLANG_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1"}
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")


class EngineFailed(UserError):
    """The engine did not start, or failed a request. The message ends with its log."""

    is_refusal = False  # It exited as it started, as it does on a flag or a file that it does not know.


@dataclass(frozen=True)
class Process:
    """Refers to a server that was started here."""

    url: str
    child: subprocess.Popen[bytes]
    log: Path
    command: Sequence[str] = ()

    def __str__(self) -> str:
        return shlex.join(self.command)

    def has_ended(self) -> bool:
        with suppress(subprocess.TimeoutExpired):
            self.child.wait(_EXIT_SECONDS)
        return self.child.returncode is not None

    def failure(self, cause: str) -> EngineFailed:
        """Quote the log's end, and its first exception, since a worker's comes long before the server gives up."""
        lines = self.log.read_text(errors="replace").splitlines()
        first = next(filter(_EXCEPTION.search, lines[:-_LOG_LINES]), None)
        shown = lines[-_LOG_LINES:]
        if first:
            shown = [first, "...", *shown]
        quoted = printable("\n".join(f"  {line[:300]}" for line in shown) or "  (nothing)")
        return EngineFailed(f"{cause}\nFrom its log, {self.log}:\n{quoted}")


@contextmanager
def running(command: Sequence[str], log: Path, minutes: float) -> Iterator[Process]:
    """Start a server on a free loopback port, and yield it once it is healthy. Its output goes to `log`."""
    with started(command, log) as process:
        await_health([process], minutes)
        yield process


@contextmanager
def started(command: Sequence[str], log: Path, variables: Mapping[str, str] | None = None) -> Iterator[Process]:
    """Start a server, with these variables added to its environment, and yield it before it is ready."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [sys.executable, "-P", supervisor.__file__, *command, "--host", _HOST, "--port", str(port)]
    log.parent.mkdir(parents=True, exist_ok=True)
    with log.open("wb") as output:
        child = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env=engine_environment(Path(command[0])) | dict(variables or {}),
            start_new_session=True,
        )
        try:
            yield Process(f"http://{_HOST}:{port}", child, log, command=command)
        finally:
            child.communicate()  # It closes the supervisor's input, and waits until all is stopped.


@contextmanager
def private_log(log: Path) -> Iterator[None]:
    """Keep an engine's log to its owner while it is written, and then free it of secrets. Engines log their flags."""
    log.parent.mkdir(parents=True, exist_ok=True)
    log.touch()
    log.chmod(0o600)
    try:
        yield
    finally:
        write_text(log, log.read_text(errors="replace"))


def engine_environment(program: Path) -> dict[str, str]:
    """Return our environment without torchrun's variables, and with the program's folder on PATH.

    Engines compile kernels with tools that are installed beside them, such as ninja. The program may be a link.
    """
    environment = _QUIET | {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
    folders = os.get_exec_path()
    own = dict.fromkeys(map(str, (program.parent, program.resolve().parent))) if program.is_absolute() else {}
    added = [folder for folder in own if folder not in folders]
    return environment | {"PATH": os.pathsep.join([*added, *folders])}


def await_health(processes: Sequence[Process], minutes: float) -> None:
    """Wait until all these servers are ready. Raise as soon as any of them has exited."""
    deadline = time.monotonic() + 60 * minutes
    while True:
        for process in processes:
            if (code := process.child.poll()) is not None:
                failure = process.failure(f"The engine exited with code {code} as it started: {process}")
                failure.is_refusal = True
                raise failure
        late = next((process for process in processes if not _is_healthy(process)), None)
        if late is None:
            return
        if time.monotonic() > deadline:
            raise late.failure(f"The engine was not ready within serve.start_minutes ({minutes:g}): {late}")
        time.sleep(0.05)


def _is_healthy(process: Process) -> bool:
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{process.url}/health", retries=False, timeout=30).status == 200
    return False
