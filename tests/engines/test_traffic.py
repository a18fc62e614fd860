"""Adapters and cached prefixes in the real engines, which LLAMA_SERVER_HEADS and VLLM_PYTHON name."""

import shlex

import pytest

from conf.schema import ServerConfig
from distill.engines import engines
from distill.engines.client import Client
from distill.engines.server import Server
from tests import served, tiny
from tests.engines.process import measured, serving, tool
from tests.engines.test_llama_cpp import DRAFT_FP32, FP32, exported
from tests.terms import save_adapter

pytestmark = pytest.mark.engines


def test_llama_cpp_serves_each_row_with_its_adapter_by_the_cards_command(runs, tmp_path):
    binary = tool("LLAMA_SERVER_HEADS")
    names = "sql", "chat", "base"
    rows = [row | {"model": names[number % 3]} for number, row in enumerate(tiny.read(runs.data))]
    job = [*runs.overrides("eagle3"), f"data.path={tiny.write_rows(tmp_path / 'log.jsonl', rows)}"]
    for seed, name in enumerate(names[:2]):
        job.append(f"target.adapters.{name}={save_adapter(tmp_path / name, runs.target, seed, lora_alpha=2)}")
    run = tmp_path / "run"
    served.draftsmith("distill", *job, f"run.dir={run}")

    with serving([binary, *exported(run, tmp_path / "out"), *FP32, *DRAFT_FP32]) as url:
        report, samples = measured(url, run, tmp_path / "measured")

    assert len({str(sample.get("terms")) for sample in samples}) == len(names)
    assert all(row["same_output"] and row["rounds"] == row["predicted_rounds"] for row in report["per_prompt"])


def test_the_accept_length_survives_a_hit_in_llama_cpps_prefix_cache(runs, tmp_path, monkeypatch):
    monkeypatch.setattr("eval.served.tune.MARGIN", 0.01)  # No draft pays for so tiny a target.
    launch = (
        "serve.engine=llama.cpp",
        f"serve.command={tool('LLAMA_SERVER_HEADS')}",
        f"serve.args={shlex.join([*FP32, *DRAFT_FP32])}",
    )
    rows = [row | {"system": "the draft never reads a token twice " * 20} for row in tiny.read(runs.data)]
    job = [*runs.overrides("eagle3"), f"data.path={tiny.write_rows(tmp_path / 'log.jsonl', rows)}"]

    served.draftsmith("distill", *job, "serve.launch=true", *launch, "serve.concurrency=[1]", f"run.dir={tmp_path}/run")

    (level,) = tiny.read(tmp_path / "run/report.json")["concurrency"]
    print(level["accept_length"], level["cold_accept_length"])
    assert level["accept_length"] == pytest.approx(level["cold_accept_length"], rel=0.02)
    assert level["accept_length"] > 1.1


def test_the_accept_length_survives_a_hit_in_vllms_prefix_cache(runs):
    run = runs["eagle3"]
    own = served.prompts(run)
    prefix = (sum(own, ()) * 20)[:400]  # Its CPU build caches whole blocks of 128.
    prompts = [prefix + each for each in own]
    arguments = [*served.from_card(run / "best", "vLLM")[2:], "--enforce-eager", "--max-model-len", "512"]
    with serving([tool("VLLM_PYTHON"), "-m", "vllm.entrypoints.openai.api_server", "--model", *arguments]) as url:
        server = Server(engines()["vllm"], Client(url, ServerConfig()), tiny.GREEDY, served.LENGTH, seed=0)
        cold = server.serve(prompts)
        server.prefixes = [len(prefix)] * len(prompts)
        warm = server.serve(prompts)
        hits = server.engine.totals(server.client)["prefix_cache_hits"]

    print("rounds", cold.rounds, warm.rounds, cold.emitted, hits)
    assert hits >= 128 * len(prompts)
    assert warm.outputs == cold.outputs
    assert warm.rounds == pytest.approx(cold.rounds, rel=0.02)
    assert cold.emitted > 1.1 * cold.rounds
