"""Runs a command, and stops every process that it started once it ends or this program's input closes.

The input closes when the job dies, even by SIGKILL, which no handler of the job would see. This file runs as a script
of its own, so it imports nothing from the package, which would load torch.
"""

import ctypes
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

SCRATCH = "DRAFTSMITH_ENGINE_SCRATCH"  # This variable may name a folder to delete once the command has stopped.
_PR_SET_CHILD_SUBREAPER = 36
_STOP_SECONDS = 20
_POLL_SECONDS = 0.02


def supervise(command: list[str]) -> int:
    """Run the command, and return its exit code as a shell reports it."""
    if sys.platform == "linux":  # A worker whose parent dies then becomes our child, whatever group it is in.
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    # A scheduler signals all processes. The job decides when we stop.
    for number in (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, lambda *_: None)
    try:
        server = subprocess.Popen(command, stdin=subprocess.DEVNULL, start_new_session=True)
    except OSError as error:
        print(f"{command[0]} cannot be run: {error.strerror}.")
        return 126
    while server.poll() is None and not select.select([sys.stdin], [], [], _POLL_SECONDS)[0]:
        pass
    _stop(server)
    return server.returncode if server.returncode >= 0 else 128 - server.returncode


def _stop(server: subprocess.Popen[bytes]) -> None:
    """Stop a server and its workers, and wait for them, since the next server needs their memory."""
    workers = psutil.Process().children(recursive=True)
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(_STOP_SECONDS)
    with suppress(ProcessLookupError):
        os.killpg(server.pid, signal.SIGKILL)
    server.kill()
    server.wait()
    deadline = time.monotonic() + _STOP_SECONDS
    while workers and time.monotonic() < deadline:
        for worker in workers:
            with suppress(psutil.Error):
                worker.kill()
        psutil.wait_procs(workers, timeout=1)
        workers = psutil.Process().children(recursive=True)


if __name__ == "__main__":
    code = supervise(sys.argv[1:])
    if SCRATCH in os.environ:
        shutil.rmtree(os.environ[SCRATCH], ignore_errors=True)
    sys.exit(code)
