"""Runs an engine's server as a child process on loopback, and stops it however this process ends."""

import os
import re
import shlex
import signal
import socket
import subprocess
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
import urllib3

from distill import UserError, printable

_HOST = "127.0.0.1"
_LOG_LINES, _STOP_SECONDS = 20, 20
_EXCEPTION = re.compile(r"^(?!.*(WARNING|INFO)).*\w(Error|Exception): ")
_QUIET = {"VLLM_HOST_IP": _HOST, "VLLM_NO_USAGE_STATS": "1"}  # vLLM would find its address by way of a public one.
_TORCHRUN = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
# Its input closes when this process dies, even by SIGKILL, which no handler of ours would see.
_WATCHDOG = 'read -r _; kill -s TERM -- "-$0"; sleep 3; kill -s KILL -- "-$0"'


class EngineFailed(UserError):
    """The engine did not start, or failed a request. The message ends with its log."""


@dataclass(frozen=True)
class Process:
    """Refers to a server that was started here."""

    url: str
    child: subprocess.Popen[bytes]
    log: Path

    def failure(self, cause: str) -> EngineFailed:
        """Quote the log's end, and its first exception, since a worker's comes long before the server gives up."""
        lines = self.log.read_text(errors="replace").splitlines()
        first = next(filter(_EXCEPTION.search, lines[:-_LOG_LINES]), None)
        shown = [*([first, "..."] if first else []), *lines[-_LOG_LINES:]]
        quoted = printable("\n".join(f"  {line[:300]}" for line in shown) or "  (nothing)")
        return EngineFailed(f"{cause}\nFrom its log, {self.log}:\n{quoted}")


@contextmanager
def running(command: Sequence[str], log: Path, minutes: float) -> Iterator[Process]:
    """Start a server on a free loopback port, and yield it once it is healthy. Its output goes to `log`."""
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    words = [*command, "--host", _HOST, "--port", str(port)]
    environment = _QUIET | {name: value for name, value in os.environ.items() if not _TORCHRUN.fullmatch(name)}
    log.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        output = stack.enter_context(log.open("wb"))
        child = subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=output, stderr=output, env=environment, start_new_session=True
        )
        watchdogs = stack.enter_context(ExitStack())  # It is dismissed only after the server has stopped.
        stack.callback(_stop, child)
        watchdogs.enter_context(_watchdog(child.pid))
        _await_health(process := Process(f"http://{_HOST}:{port}", child, log), shlex.join(command), minutes)
        yield process


@contextmanager
def _watchdog(group: int) -> Iterator[None]:
    words, quiet = ["/bin/sh", "-c", _WATCHDOG, str(group)], subprocess.DEVNULL
    with subprocess.Popen(words, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True) as watchdog:
        try:
            yield
        finally:
            watchdog.kill()


def _await_health(process: Process, shown: str, minutes: float) -> None:
    deadline = time.monotonic() + 60 * minutes
    while (code := process.child.poll()) is None:
        with suppress(urllib3.exceptions.HTTPError):
            if urllib3.request("GET", f"{process.url}/health", retries=False, timeout=30).status == 200:
                return
        if time.monotonic() > deadline:
            raise process.failure(f"The engine was not ready within serve.start_minutes ({minutes:g}): {shown}")
        time.sleep(0.05)
    raise process.failure(f"The engine exited with code {code} as it started: {shown}")


def _stop(child: subprocess.Popen[bytes]) -> None:
    """Stop a server and its workers, and wait for them, since the next server needs their memory."""
    workers = []
    with suppress(psutil.Error):
        workers = psutil.Process(child.pid).children(recursive=True)
    try:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(_STOP_SECONDS)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.wait()
        deadline = time.monotonic() + _STOP_SECONDS
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()  # It may have left the group.
                while worker.status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                    time.sleep(0.02)
