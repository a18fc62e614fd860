"""The benchmarks print tables of finite figures. How fast anything is is not judged here."""

import json
import math
import re
import runpy
import sys
from pathlib import Path

import pytest

from bench import recipes
from tests import chats, tiny

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("name", "arguments", "row"),
    [
        ("step", "--repeats 1", "stock"),
        ("rounds", "draft={model} --prompts 1", "plain"),
        ("replies", "--batch 4 --batches 1", "generate_batch"),
        ("train_step", "--warmup 0 --repeats 1", "the whole run"),
        ("lm_shapes", "drafter=lm --shapes 2/40/1 --replies 2", "2/40/1"),
        ("coverage", "--pairs 4 --sizes 2", "2 "),
        ("selection", "draft={model} --selections 1 select.timed_limit=2", "3 "),
        ("scale", "--rows 30", "30 "),
        ("paths", "--repeats 1 --context 8 --tokens 4", "general"),
        ("turns", "--turns 2 --chats 1", "log "),
        (
            "window",
            "--trained 40 --tested 60 --chats 4 --tests 1 --windows 8 data.path={chats} eval.path={chats}",
            "under 512",
        ),
        ("headline", "drafter=lm drafter.model={model} draft={model} --stock-prompts 2", "stock assisted"),
    ],
)
def test_a_benchmark_runs(small_job, model, tmp_path, monkeypatch, capsys, name, arguments, row):
    monkeypatch.chdir(tmp_path)
    log = tiny.write_rows("chats.jsonl", [chats.said(f"w{n}", "w5 w6") for n in range(10, 50)])
    monkeypatch.setattr(sys, "argv", [name, *small_job, *arguments.format(model=model, chats=log).split()])
    runpy.run_module(f"bench.{name}", run_name="__main__", alter_sys=True)
    line = next(line for line in capsys.readouterr().out.splitlines() if f"| {row}" in line)
    figures = [float(each) for each in re.findall(r"(?<=\| )-?(?:\d[\d.]*|nan|inf)(?=[ x])", line.partition(row)[2])]
    assert all(0 <= figure < math.inf for figure in figures)
    assert any(figures)


def test_one_command_trains_the_arms_and_prints_their_table(small_job, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    sections = [{"title": "Losses", "base": "sampling.temperature=1", "sweeps": ["objective=kl,lk"]}]
    plan = {"common": "select.evaluations=1", "prompts": {"selection": 3, "test": 4}, "depth": 3, "sections": sections}
    Path("plan.yaml").write_text(json.dumps(plan))
    monkeypatch.setattr(sys, "argv", ["recipes", "--plan", "plan.yaml", *small_job])
    recipes.main()
    shown = capsys.readouterr().out
    assert re.search(r"`objective=kl` \| 6 \|.*`objective=lk` \| 6 \|.*% to ", shown, re.DOTALL)
    monkeypatch.setattr(recipes.subprocess, "run", None)
    recipes.main()
    assert capsys.readouterr().out == shown


def test_the_forecast_is_held_against_a_finished_run(command, small_job, monkeypatch, capsys):
    command("distill", *small_job, "eval.min_confidence=0.01", "run.dir=run")
    monkeypatch.setattr(sys, "argv", ["forecast", *small_job, "draft=run"])
    runpy.run_module("bench.forecast", run_name="__main__", alter_sys=True)
    assert re.search(r"\| [+-][\d.]+% +\|", capsys.readouterr().out)
