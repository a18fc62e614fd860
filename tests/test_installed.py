"""The product as users get it: from a wheel, and on a real model."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from hatchling.builders.wheel import WheelBuilder

from tests import tiny

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]


def test_the_wheel_runs_a_users_experiment_beside_their_own_train_py(small_job, tmp_path):
    (wheel,) = WheelBuilder(str(ROOT)).build(directory=str(tmp_path), versions=["standard"])
    site = tmp_path / "site"
    work = tmp_path / "work"
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-index", "--target", site, wheel]
    subprocess.run(install, check=True)
    (work / "mine" / "experiment").mkdir(parents=True)
    (work / "mine" / "experiment" / "own.yaml").write_text("# @package _global_\ndefaults:\n  - quickstart\nseed: 5\n")
    (work / "train.py").write_text("raise SystemExit('shadowed')")

    script = [site / "bin" / "draftsmith", "distill", "--config-dir", "mine", "+experiment=own", *small_job]
    subprocess.run(script, cwd=work, env=os.environ | {"PYTHONPATH": str(site)}, check=True)

    (folder,) = work.glob("runs/own-*")
    config = json.loads((folder / "settings.json").read_text())["config"]
    assert (config["seed"], config["train.epochs"]) == (5, 3.5)
    assert (folder / "report.json").exists()
    for shipped in (
        "conf/prompts/python_tasks.jsonl",
        "conf/experiment/quickstart.yaml",
        "distill/runtime/cpu/kernels.cpp",
        "distill/runtime/cpu/int16.cpp",
        "draftsmith/py.typed",
        "draftsmith/__init__.pyi",
    ):
        assert (site / shipped).exists()


def test_a_short_quickstart_on_the_real_model(tmp_path):
    overrides = "data.limit=24 train.max_steps=10 eval.limit=2 eval.max_new_tokens=24 select.limit=2 run.dir=run"
    overrides += " replies.max_new_tokens=32"
    job = [sys.executable, "-m", "train.distill", "+experiment=quickstart", "runtime.device=cpu", *overrides.split()]
    subprocess.run(job, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)

    sample = json.loads((tmp_path / "run" / "samples.jsonl").read_text().splitlines()[0])
    assert sample["output_ids"] == tiny.generate("HuggingFaceTB/SmolLM2-135M-Instruct", sample["prompt_ids"], 24, 2)
    assert json.loads((tmp_path / "run" / "report.json").read_text())["accept_length"] > 1.1
