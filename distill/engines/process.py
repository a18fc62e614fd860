"""Runs an engine's server as a child process on loopback, and stops it however this process ends."""

import os
import re
import shlex
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import urllib3

from distill import UserError, printable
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
            env=_environment(Path(command[0])),
            start_new_session=True,
        )
    try:
        process = Process(f"http://{_HOST}:{port}", child, log)
        _await_health(process, shlex.join(command), minutes)
        yield process
    finally:
        child.communicate()  # It closes the supervisor's input, and waits until all is stopped.


def _environment(program: Path) -> dict[str, str]:
    """Return our environment without torchrun's variables, and with the program's folder on PATH.

    Engines compile kernels with tools that are installed beside them, such as ninja. The program may be a link.
    """
    environment = _QUIET | {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
    folders = os.get_exec_path()
    own = dict.fromkeys(map(str, (program.parent, program.resolve().parent))) if program.is_absolute() else {}
    added = [folder for folder in own if folder not in folders]
    return environment | {"PATH": os.pathsep.join([*added, *folders])}


def _await_health(process: Process, shown: str, minutes: float) -> None:
    deadline = time.monotonic() + 60 * minutes
    while (code := process.child.poll()) is None:
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", f"{process.url}/health", retries=False, timeout=30).status == 200:
                return
        if time.monotonic() > deadline:
            raise process.failure(f"The engine was not ready within serve.start_minutes ({minutes:g}): {shown}")
        time.sleep(0.05)
    failure = process.failure(f"The engine exited with code {code} as it started: {shown}")
    failure.is_refusal = True
    raise failure
