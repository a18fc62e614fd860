"""features.mode=server: a running engine has the target's layers, and the job loads none of them."""

import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from distill import read_json, write_json
from distill.targets import Pretrained
from tests import chats, jobs, served, stand_in, tiny
from tests.states_server import StatesServer


@pytest.fixture
def start(tmp_path, model):
    servers = []

    def one(layers=(0, 2, 3, 4), target=model, folder="states"):
        servers.append(StatesServer(target, tmp_path / folder, layers))
        return servers[-1]

    yield one
    for server in servers:
        server.shutdown()
        server.server_close()


@pytest.fixture
def job(small_job):
    sizes = "eval.depths=[3]", "select.evaluations=2", "train.log_every=1", "train.batch_size=4"
    return "distill", *small_job, *sizes, "server.concurrency=2", "server.retries=0"


def without_layers(model, folder):
    """A sharded copy of a model, which lacks the file of its layers."""
    weights = load_file(shutil.copytree(model, folder) / "model.safetensors")
    files = {name: "layers.safetensors" if ".layers." in name else "ends.safetensors" for name in weights}
    save_file({name: x for name, x in weights.items() if ".layers." not in name}, folder / "ends.safetensors")
    write_json(folder / "model.safetensors.index.json", {"weight_map": files})
    (folder / "model.safetensors").unlink()
    write_json(
        folder / "config.json",
        read_json(folder / "config.json") | {"quantization_config": {"quant_method": "modelopt"}},
    )
    return folder


@pytest.mark.parametrize("is_chat", [False, True], ids=["prompts", "dialogues"])
def test_it_learns_what_a_local_job_does_without_the_targets_layers(command, job, start, model, tmp_path, is_chat):
    if is_chat:
        rows = [chats.said(f"w{n}", "w5 w6", "w7 w8") for n in range(10, 40)]
        job = *job, f"data.path={tiny.write_rows('chats.jsonl', rows)}"
    command(*job, "run.dir=local")
    servers = (start(), start())
    ends = without_layers(model, tmp_path / "ends")
    urls = f"features.urls=[{','.join(repr(server.url) for server in servers)}]"
    command(*job, "run.dir=served", f"target.model={ends}", "features.mode=server", urls)
    ours, theirs = (tiny.read(f"{run}/report.json") for run in ("served", "local"))
    assert jobs.losses("served") == pytest.approx(jobs.losses("local"), rel=2e-2)
    assert ours["accept_length"] == pytest.approx(theirs["accept_length"], rel=0.05)
    assert (ours["speedup"], ours["verdict"]) == (None, "inconclusive")
    outputs = [[row["output_ids"] for row in tiny.read(f"{run}/samples.jsonl")] for run in ("served", "local")]
    assert outputs[0] == outputs[1]
    assert all({1, 12} == set(server.asked) and server.most_files <= 8 for server in servers)
    assert "It is not known that the server hands over the layers [0, 2, 3, 4]" in ours["warnings"][0]
    assert "replayed along" in Path("served/report.html").read_text()
    assert "vllm serve" in Path("served/best/README.md").read_text()
    assert not list(tmp_path.glob("states/*"))


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_server_that_dies_stops_the_run_and_no_step_is_lost(command, job, start, count):
    server = start()
    job = *job, "features.mode=server", f"server.url={server.url}", "train.max_steps=12", "select.evaluations=1"
    job = *job, "train.state_weight=0"  # Its scale would take more requests before the first step.
    command(*job, "run.dir=whole", "train.batch_size=2")
    server.lives = server.asked.count(1) + 3 + count * 24 + 12 + 12
    ended = jobs.run(count, *job, "run.dir=parts", "train.batch_size=2")
    assert ended.codes == [1] * count
    step = int(re.search(r"answered 503.*The run is saved after step (\d+)", ended.logs[0])[1])
    assert step == len(jobs.losses("parts")) > 0
    server.lives = float("inf")
    command(*job, "run.dir=parts", "train.batch_size=2")
    assert jobs.losses("parts") == pytest.approx(jobs.losses("whole"), rel=1e-3)


@pytest.mark.parametrize(
    ("layers", "spoil", "cause"),
    [
        ((0, 2, 4), lambda t: t, r"shape \[3, 32\], and \[4, 32\] is needed. Start it as: vllm serve .*\[0, 2, 3, 4\]"),
        ((0, 1, 2, 3), lambda t: t, "do not lead to its own next token"),
        ((0, 2, 3, 4), lambda t: t | {"hidden_states": t["hidden_states"][2:]}, "6 rows for 8 tokens"),
        ((0, 2, 3, 4), lambda t: t | {"token_ids": t["token_ids"] + 1}, "other tokens"),
        ((0, 2, 3, 4), lambda t: t | {"hidden_states": t["hidden_states"] / 0}, "not finite"),
        ((0, 2, 3, 4), lambda t: {"weight": torch.ones(1)}, "holds no hidden states"),
    ],
)
def test_states_that_do_not_fit_stop_the_job_before_any_reply(command, job, start, tmp_path, layers, spoil, cause):
    server = start(layers)
    server.spoil = spoil
    with pytest.raises(SystemExit, match=cause):
        command(*job, "features.mode=server", f"server.url={server.url}")
    assert set(server.asked) == {1}
    assert bool(list(tmp_path.glob("states/*"))) == (cause == "holds no hidden states")


def test_a_server_whose_folder_names_other_layers_is_refused(command, job, start):
    server = start((0, 1, 2, 4), folder="draftsmith-0-1-2-4")
    with pytest.raises(SystemExit, match=r"other layers than the draft reads.*draftsmith-0-2-3-4"):
        command(*job, "features.mode=server", f"server.url={server.url}")


def test_the_verdict_comes_from_the_engine_whose_output_the_server_scores(command, job, start, runs, monkeypatch):
    server = start((2, 3, 5, 6), runs.target)
    monkeypatch.setattr(Pretrained, "load", None)
    monkeypatch.setattr("eval.served.bench.QUICK_START", 0.0)
    program = shlex.join([sys.executable, "-S", stand_in.__file__, "--record", "log", "--garble"])
    engine = "serve.launch=true", "serve.engine=vllm", f"serve.command={program}", "serve.concurrency=[1]"
    own = f"target.model={runs.target}", f"data.path={runs.data}", "drafter.taps=[2,3,5]", "run.dir=run"
    command(*job, "features.mode=server", f"server.url={server.url}", *own, *engine)
    report = tiny.read("run/report.json")
    assert "output_changed" in [finding["name"] for finding in report["findings"] if finding["blocks"]]
    assert report["verdict_for"] == {"engine": "vllm", "concurrency": 1}
    assert report["verdict"] == "do_not_ship"
    assert report["loop"]["accept_length"] == report["replayed"][-1]["accept_length"]


def test_the_native_head_is_replayed_beside_the_draft(command, job, start, tmp_path):
    folder = served.save_target(tmp_path / "hybrid", "qwen3_5_text")
    server = f"server.url={start(target=folder).url}"
    command(*job, f"target.model={folder}", "features.mode=server", server, "select.evaluations=1", "run.dir=run")
    command("eval", *job[1:], f"target.model={folder}", "draft=native", "eval.lookup=false", "run.dir=decoded")
    replayed = tiny.read("run/report.json")["replayed"][0]["native_accept_length"]
    assert replayed == pytest.approx(tiny.read("decoded/report.json")["accept_length"])
    assert "native head" in Path("run/report.html").read_text()
