"""Adapters and cached prefixes in the real engines, which LLAMA_SERVER_HEADS and VLLM_PYTHON name."""

import shlex

import pytest

from tests import served, tiny
from tests.engines.process import QUIET, measured, serving, tool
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


@pytest.mark.parametrize(
    ("engine", "setting", "arguments"),
    [
        ("llama.cpp", "LLAMA_SERVER_HEADS", [*FP32, *DRAFT_FP32]),
        ("vllm", "VLLM_PYTHON", ["--dtype", "float32", "--enforce-eager", "--max-model-len", "512"]),
    ],
)
def test_the_accept_length_survives_a_hit_in_the_prefix_cache(runs, tmp_path, monkeypatch, engine, setting, arguments):
    for name, value in QUIET.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr("eval.served.tune.MARGIN", 0.01)  # No draft pays for so tiny a target.
    launch = f"serve.engine={engine}", f"serve.command={tool(setting)}", f"serve.args={shlex.join(arguments)}"
    rows = [row | {"system": "the draft never reads a token twice " * 20} for row in tiny.read(runs.data)]
    job = [*runs.overrides("eagle3"), f"data.path={tiny.write_rows(tmp_path / 'log.jsonl', rows)}"]

    served.draftsmith("distill", *job, "serve.launch=true", *launch, "serve.concurrency=[1]", f"run.dir={tmp_path}/run")

    (level,) = tiny.read(tmp_path / "run/report.json")["concurrency"]
    print(level["accept_length"], level["cold_accept_length"])
    assert level["accept_length"] == pytest.approx(level["cold_accept_length"], rel=0.02)
    assert level["accept_length"] > 1.1
