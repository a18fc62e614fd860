"""Whole cycles against the real engines, which LLAMA_SERVER_HEADS and VLLM_PYTHON name, while they serve traffic."""

import json
import os
import shlex
import signal
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import urllib3

from tests import jobs, served, tiny
from tests.engines.process import measured, serving, tool
from tests.engines.test_llama_cpp import DRAFT_FP32, FP32
from tests.engines.test_vllm import SMALL
from tests.live import Logs

pytestmark = pytest.mark.engines
WATCH = "refresh.watch_rounds=300", "refresh.watch_minutes=2", "serve.start_minutes=1", "server.timeout=30"


@contextmanager
def traffic(url, prompts):
    """Keep sending the prompts, as the server's own users would. Yields each prompt's distinct replies."""
    stop = threading.Event()
    replies = {prompt: set() for prompt in prompts}

    def send():
        while not stop.is_set():
            for prompt in prompts:
                body = {"prompt": prompt, "max_tokens": served.LENGTH, "temperature": 0}
                with suppress(urllib3.exceptions.HTTPError, KeyError):
                    answer = urllib3.request("POST", f"{url}/v1/completions", json=body, retries=False).json()
                    replies[prompt].add(answer["choices"][0]["text"])
            stop.wait(0.2)

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield replies
    finally:
        stop.set()
        thread.join()


@pytest.fixture
def logs(runs, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    logs = Logs(runs, tmp_path, adapters=False)
    logs.add(60)
    return logs


def test_llama_cpp_is_restarted_with_each_new_draft_and_with_the_old_one_if_its_counters_fall_short(logs, runs):
    spoilt = served.with_a_wrong_part(runs["eagle3"], Path("wrong"), "lm_head.weight")
    served.draftsmith("export", f"draft={spoilt}", "format=gguf", "run.dir=export")
    port = jobs.free_port()
    url = f"http://127.0.0.1:{port}"
    words = [tool("LLAMA_SERVER_HEADS"), "-m", "export/gguf/target.gguf", "--spec-type", "draft-eagle3", "--metrics"]
    words += ["--spec-draft-n-max", "3", "--host", "127.0.0.1", "--port", str(port), *FP32, *DRAFT_FP32]
    script = Path("restart.sh")
    script.write_text(
        "#!/bin/sh\n"
        "test -f pid && kill -9 $(cat pid) && sleep 0.5\n"
        "draft=live/current/draft.gguf\n"
        "test -f spoilt && draft=export/gguf/draft.gguf && rm spoilt\n"
        f"{shlex.join(words)} -md $draft >> server.log 2>&1 &\n"
        "echo $! > pid\n"
    )
    script.chmod(0o755)
    keys = "serve.engine=llama.cpp", f"refresh.server={url}", "refresh.restart=./restart.sh", *WATCH
    try:
        with traffic(url, served.prompts(runs["eagle3"])) as replies:
            cycles = [logs.refresh(*keys, "train.max_steps=3"), logs.refresh(*keys)]
            Path("spoilt").touch()
            for count in (100, 200):
                logs.add(count)
                cycles.append(logs.refresh(*keys, "eval.limit=20"))
    finally:
        os.kill(int(Path("pid").read_text()), signal.SIGKILL)

    print(json.dumps(cycles, indent=1))
    first, _, bad, good = (each["served_accept_length"] for each in cycles)
    assert (logs.actions, logs.in_service) == (["promoted", "kept", "rolled_back", "promoted"], 4)
    assert bad < 1.2 < first < good
    assert {len(texts) for texts in replies.values()} == {1}


@pytest.mark.parametrize("tokens", ["200", "null"])  # With all tokens, it shares the target's head.
def test_vllm_takes_a_new_draft_in_place_and_then_takes_that_drafts_very_rounds(logs, runs, monkeypatch, tokens):
    logs.overrides.append(f"drafter.vocab_size={tokens}")
    logs.refresh("serve.engine=vllm", "train.max_steps=3", "drafter.window=0")
    arguments = served.from_card(logs.live / "current", "vLLM")[2:]
    arguments += ["--worker-extension-cls", "draftsmith.vllm_worker.DraftSwap", *SMALL.split()]
    monkeypatch.setenv("VLLM_SERVER_DEV_MODE", "1")
    monkeypatch.setenv("PYTHONPATH", str(Path(tiny.__file__).parents[1]))
    logs.add(100)
    with serving([tool("VLLM_PYTHON"), "-m", "vllm.entrypoints.openai.api_server", "--model", *arguments]) as url:
        with traffic(url, served.prompts(logs.live / "cycles/0001")) as replies:
            cycle = logs.refresh("serve.engine=vllm", f"refresh.server={url}", "drafter.window=0", *WATCH)
        run = logs.live / "cycles/0002"
        _, samples = measured(url, run, Path("measured"))

    print(cycle)
    assert (cycle["action"], logs.in_service) == ("promoted", 2)
    assert cycle["served_accept_length"] == pytest.approx(cycle["new_accept_length"], rel=0.25)
    assert [sample["verifications"] for sample in samples] == [each.steps for each in served.expected(run, runs.target)]
    assert {len(texts) for texts in replies.values()} == {1}
