"""The benchmarks run and print their tables. What they measure is not judged here."""

import runpy
import sys

import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "arguments", "row"),
    [
        ("step", "--repeats 1", "stock"),
        ("rounds", "draft={model} --prompts 1", "plain"),
        ("replies", "--batch 4 --batches 1", "generate_batch"),
        ("train_step", "--repeats 1", "ours, muon"),
        ("lm_shapes", "drafter=lm --shapes 2/40/1 --replies 2", "2/40/1"),
        ("headline", "drafter=lm drafter.model={model} draft={model} --stock-prompts 2", "stock assisted"),
    ],
)
def test_a_benchmark_runs(small_job, model, tmp_path, monkeypatch, capsys, name, arguments, row):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", [name, *small_job, *arguments.format(model=model).split()])
    runpy.run_module(f"bench.{name}", run_name="__main__", alter_sys=True)
    assert f"| {row}" in capsys.readouterr().out
