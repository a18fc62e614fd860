"""Engines as test tools: found by a setting, bound to loopback, with their telemetry off."""

import os
import signal
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import urllib3

from tests import jobs, served, tiny

QUIET = {
    **dict.fromkeys(("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_DISABLE_TELEMETRY", "HF_HUB_OFFLINE"), "1"),
    **dict.fromkeys(("VLLM_HOST_IP", "SGLANG_HOST_IP"), "127.0.0.1"),  # Or they find theirs by way of a public one.
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "OMP_NUM_THREADS": "1",
}


def tool(setting):
    return os.environ.get(setting) or pytest.skip(f"set {setting}; see the Makefile")


@contextmanager
def serving(command):
    port = jobs.free_port()
    url = f"http://127.0.0.1:{port}"
    command = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.NamedTemporaryFile() as log, tempfile.TemporaryDirectory() as empty:
        options = {"env": os.environ | QUIET, "cwd": empty, "stdout": log, "stderr": log, "start_new_session": True}
        process = subprocess.Popen(command, **options)
        try:
            deadline = time.monotonic() + 400
            while not _is_up(url):
                assert process.poll() is None
                assert time.monotonic() < deadline
                time.sleep(0.2)
            yield url
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            print(Path(log.name).read_text(errors="replace")[-6000:])


def _is_up(url):
    with suppress(urllib3.exceptions.HTTPError):
        return urllib3.request("GET", f"{url}/health", retries=False, timeout=5).status == 200
    return False


def measured(url, run, folder, *settings):
    """What `eval.engine` finds: its report, and its samples."""
    served.draftsmith(
        "engine", f"draft={run}", f"server.url={url}", f"run.dir={folder}", "serve.concurrency=[1]", *settings
    )
    return tiny.read(folder / "report.json"), tiny.read(folder / "samples.jsonl")
