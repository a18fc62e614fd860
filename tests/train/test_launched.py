"""features.mode=engine: the job starts vLLM for the replies and the features. Here tests/stand_in.py is that vLLM."""

import json
import re
import shlex
import signal
import sys
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from conf.compose import compose_config
from distill import UserError
from distill.engines import engines
from distill.engines.division import best_ranks, devices_per_server, divide
from distill.targets import Pretrained
from eval.inputs import Inputs
from tests import jobs, stand_in, tiny
from tests.elsewhere import OnAnotherHost
from tests.simulated import launched, still_running
from tests.states_server import StatesServer
from train.data.own_servers import OwnServers
from train.step import Trainer

PROGRAM = shlex.join([sys.executable, "-S", stand_in.__file__])


@pytest.fixture
def backend(model, tmp_path):
    server = StatesServer(model, tmp_path / "unused", ())
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def local(small_job, command):
    return "distill", *small_job, "eval.depths=[3]", "train.log_every=1", "train.batch_size=4", "run.dir=run"


@pytest.fixture
def job(local, backend):
    flags = f"serve.args=--record record.jsonl --model-at {backend.url}"
    return *local, "features.mode=engine", f"serve.command={PROGRAM}", flags, "server.concurrency=2"


def value(start, flag):
    return stand_in.StandIn(start["words"]).flag(flag)


def purposes():
    """Return what each server was started for, and forget them."""
    assert still_running() == []
    starts = launched()
    Path("record.jsonl").unlink(missing_ok=True)
    for start in starts:
        if connector := value(start, "--kv-transfer-config"):
            states = Path(json.loads(connector)["kv_connector_extra_config"]["shared_storage_path"])
            deadline = time.monotonic() + 30  # The supervisor deletes it after the server has ended.
            while states.exists() and time.monotonic() < deadline:
                time.sleep(0.05)
            assert not states.exists()
    names = {None: "plain", "extract_hidden_states": "states"}
    methods = [json.loads(value(start, "--speculative-config") or "{}").get("method") for start in starts]
    return [names.get(method, "draft") for method in methods]


def test_a_node_is_divided_for_throughput():
    assert [devices_per_server(size * 2e9, 85e9) for size in (8, 32.8, 70.6, 405)] == [1, 2, 4, 16]
    assert [best_ranks(8, size) for size in (1, 2, 4, 8, 16)] == [2, 2, 4, 0, 0]
    assert vars(divide(8, range(4), 4)) == {"replies": [[4, 5, 6, 7], [0, 1, 2, 3]], "states": [[4, 5, 6, 7]]}
    assert vars(divide(5, [1], 2)) == {"replies": [[0, 2], [3, 4]], "states": [[0, 2], [3, 4]]}


@pytest.mark.parametrize(
    ("given", "words", "devices"),
    [(None, "--tensor-parallel-size 4", 4), ("-tp 2", "-tp 2", 2), ("-tp=2 -pp 3", "-tp=2 -pp 3", 6)],
)
def test_the_users_own_flags_decide_a_servers_devices(given, words, devices):
    flags = engines()["vllm"].with_devices(given, 4)
    assert (" ".join(flags), engines()["vllm"].all_devices(flags)) == (words, devices)


def test_it_learns_what_a_local_job_does_and_starts_only_what_is_needed(command, local, job, monkeypatch):
    command(*local, "run.dir=local")
    monkeypatch.setattr(Pretrained, "load", None)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 5)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "7,5,GPU-a,1,0")
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    job = *job, "features.devices=2"
    command(*job, "dry_run=true")
    assert purposes() == []

    command(*job)
    starts = launched()
    asked = Counter(map(int, Path("record.asked").read_text().split()))
    assert purposes() == ["states"] * 2 + ["plain"] * 2 + ["states"] * 2
    assert jobs.losses("run") == pytest.approx(jobs.losses("local"), rel=2e-2)
    ours, theirs = (tiny.read(f"{run}/report.json") for run in ("run", "local"))
    assert ours["accept_length"] == pytest.approx(theirs["accept_length"], rel=0.05)
    assert "layers_unknown" not in [finding["name"] for finding in ours["findings"]]
    assert [asked[start["pids"][0]] for start in starts[2:4]] == [6, 6]
    assert {start["CUDA_VISIBLE_DEVICES"] for start in starts[2:4]} == {"7,5", "GPU-a,1"}
    assert {value(start, "--host") for start in starts} == {"127.0.0.1"}
    assert {value(start, "--tensor-parallel-size") for start in starts} == {"2"}
    assert not starts[-1]["PYTORCH_CUDA_ALLOC_CONF"]

    command(*job, "serve.command=missing")
    assert purposes() == []
    command(*job, "run.dir=again", "features.devices=4", "run.test=false")  # Other ports, and the same cached replies.
    assert purposes() == ["states"]
    assert tiny.read("again/settings.json")["settings"] == tiny.read("run/settings.json")["settings"]


def test_an_evaluation_says_how_to_test_such_a_target(command, job):
    with pytest.raises(SystemExit, match=r"repeat its training command with serve\.launch=true"):
        command("eval", *job[1:], "draft=lookup")


def test_preparing_starts_the_plain_server_alone(command, job):
    command("prepare", *job[1:])
    assert purposes() == ["plain"]


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("serve.command=missing", "starts vLLM on each node, and missing is not a program.*features.mode=server"),
        ("serve.args=--port 1", "Remove --port from serve.args"),
        ("serve.args=--record record.jsonl --refuse extract", r"(?s)exited with code 1.*root cause.*vLLM 0\.32"),
    ],
)
def test_an_engine_that_cannot_work_stops_the_job_before_any_reply(command, job, setting, cause):
    with pytest.raises(SystemExit, match=cause):
        command(*job, setting)
    assert "plain" not in purposes()


@pytest.mark.parametrize(
    ("devices", "fix"),
    [
        (8, r"leave 0 of a node's 8.*RANKS_PER_NODE=4.* torchrun --nproc-per-node=4 -m train.distill target.model="),
        (4, "leave 0 of a node's 4. Take a node with more GPUs"),
    ],
)
def test_too_many_ranks_are_refused_with_the_command_that_fits(job, monkeypatch, tmp_path, devices, fix):
    inputs = Inputs(compose_config([*job[1:], "features.devices=4"]), ends_only=True)
    inputs.runtime = replace(inputs.runtime, device=torch.device("cuda", 0))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: devices)
    monkeypatch.setattr("distill.run.ranks.count", lambda: devices)
    with pytest.raises(UserError, match=f"vLLM needs 4 GPUs beside training.*{fix}"):
        OwnServers(inputs, [0, 4], tmp_path).require_startable()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_killed_job_leaves_no_server_and_resumes_with_no_plain_one(command, job, number):
    job = *job, "train.save_minutes=0"
    assert jobs.run(1, *job, fault=jobs.Fault("train.step.Trainer.step", 3, number)).codes != [0]
    assert purposes() == ["states", "plain", "states"]
    command(*job)
    assert purposes() == ["states"]
    command(*job, "run.dir=whole")
    assert jobs.losses("run") == pytest.approx(jobs.losses("whole"), rel=1e-3)


@pytest.mark.slow
def test_a_crash_in_training_is_shown_with_the_log_and_loses_no_step(command, job, backend, monkeypatch):
    take = Trainer.step

    def crash_in_the_third(trainer, number):
        if number == 2:
            backend.lives = 0
        return take(trainer, number)

    monkeypatch.setattr(Trainer, "step", crash_in_the_third)
    with pytest.raises(SystemExit, match=r"(?s)saved after step \d+.*vLLM has crashed.*out of memory") as ended:
        command(*job, "train.max_steps=12", "select.evaluations=1", "server.retries=0")
    assert int(re.search(r"after step (\d+)", str(ended.value))[1]) == len(jobs.losses("run")) > 0
    assert still_running() == []


@pytest.mark.slow
@pytest.mark.parametrize("nodes", [1, 2])
def test_each_node_starts_its_own_servers_and_fetches_its_share(command, job, nodes):
    assert jobs.run(2, *job, fault=OnAnotherHost() if nodes == 2 else None).codes == [0, 0]
    starts = launched()
    asked = Counter(map(int, Path("record.asked").read_text().split()))
    assert purposes() == ["states"] * nodes + ["plain"] * nodes + ["states"] * nodes
    assert [asked[start["pids"][0]] for start in starts[nodes : 2 * nodes]] == [12 // nodes] * nodes
    assert {start["rank"] for start in starts} == {None}
    command(*job, "run.dir=one")
    assert jobs.losses("run") == pytest.approx(jobs.losses("one"), rel=2e-3)


@pytest.mark.slow
def test_the_servers_make_way_for_the_engine_that_tests_the_draft(command, job, runs, backend, tmp_path):
    own = StatesServer(runs.target, tmp_path / "unused", ())
    sizes = f"target.model={runs.target}", f"data.path={runs.data}", "drafter.taps=[2,3,5]", "eval.lookup=false"
    engine = "serve.launch=true", "serve.engine=vllm", "serve.concurrency=[1]", "features.devices=2"
    engine = *engine, f"eval.incumbent={runs['eagle3']}"  # It reads other layers.
    flags = f"serve.args=--record record.jsonl --alone --model-at {own.url}"
    try:
        assert jobs.run(2, *job, *sizes, *engine, flags).codes == [0, 0]
    finally:
        own.shutdown()
        own.server_close()
    assert {value(start, "--tensor-parallel-size") for start in launched()} == {"2"}
    exported = [value(start, "--speculative-config") or "" for start in launched()]
    assert "[1, 2, 3, 5, 6]" in exported[-1]
    assert "draft" in purposes()
    assert tiny.read("run/report.json")["verdict_for"] == {"engine": "vllm", "concurrency": 1}


@pytest.mark.gpu
def test_on_a_gpu_the_ranks_device_serves_the_replies_and_then_trains(command, job, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    command(*job, "runtime.device=cuda", "runtime.precision=fp32", "features.devices=1")
    devices = [start["CUDA_VISIBLE_DEVICES"] for start in launched()]
    assert purposes() == ["states", "plain", "plain", "states"]
    assert (devices[0], sorted(devices[1:3]), devices[3]) == ("1", ["0", "1"], "1")
    assert tiny.read("run/report.json")["accept_length"] >= 1
