"""Starts what needs a GPU on the stand-in for one, with the Hub offline. All figures are modelled."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

from bench import fullsize
from bench.proof.suite import gpu_test_files
from bench.standin.shapes import HUB_IDS

ROOT = Path(__file__).parents[1]
pytestmark = [
    pytest.mark.slow,
    pytest.mark.compiler,
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="needs a CPU build of torch"),
]
USABLE_GB = 72  # Of an H100's 85. The rest is for fragments, graphs and the evaluations.


def on_stand_in(*arguments):
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "bench.standin", *arguments]
    ended = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout[-8000:] + ended.stderr[-4000:]
    return ended.stdout


def test_the_gpu_tests_and_a_job_for_each_family_pass():
    shown = on_stand_in("pytest", "-q", "-rs", "-m", "gpu", *gpu_test_files())
    assert int(re.search(r"(\d+) passed", shown)[1]) > 60
    assert set(re.findall(r"SKIPPED .*: (.*)", shown)) == {"needs two CUDA devices"}


def test_each_part_of_the_gpu_proof_runs_at_a_tiny_size():
    shown = on_stand_in("bench.gpu_proof", "--tiny")
    assert re.search(r"\| one test +\| +\| 1 +\| 0 ", shown)
    assert re.search(r"\| lm +\| greedy +\| \d\.\d\d .* of 2 ", shown)
    assert re.search(r"\| 30b, dflash +\| batch of 2 +\| \d+ ", shown)
    assert re.findall(r"Fastest for (.*?):", shown) == ["8b", "30b, experts", "70b", "eagle3", "dflash"]
    for family in ("eagle3", "dflash"):
        plain, compiled = re.findall(rf"\| {family} +\| (?:sdpa|flex).*?\| \d+ +\| ([\d.]+) +\| \S+ +\| (\d+) ", shown)
        assert float(compiled[0]) == pytest.approx(float(plain[0]), rel=0.05)
        assert int(compiled[1]) > int(plain[1]) == 0


def test_each_large_experiment_fits_one_gpu_in_its_worst_step():
    targets = {yaml.safe_load(path.read_text())["model"] for path in ROOT.glob("conf/target/*.yaml")}
    assert {name for name in targets if "Smol" not in name} <= HUB_IDS.keys()
    cases = fullsize.experiments()
    assert {HUB_IDS[name] for name in targets & HUB_IDS.keys()} == {case.target for case in cases.values()}
    # A hybrid's features take 130,000 operators, and its peak lies in the draft's passes.
    quicker = [replace(case, runs_target=case.target != "9b") for case in cases.values()]
    counted = dict(zip(cases, fullsize.count(quicker), strict=True))
    assert {
        name: each["step"]["peak_gb"] for name, each in counted.items() if each["step"]["peak_gb"] > USABLE_GB
    } == {}
    assert all(each["step"]["peak_gb"] > each["target_gb"] + 3 for each in counted.values())


def test_a_round_of_a_mixture_of_experts_costs_about_two_plain_steps():
    (counted,) = fullsize.count([replace(fullsize.CASES["30b-preset"], depths=(0, 7), trains=False)])
    assert counted["target_gb"] == pytest.approx(61.1, abs=0.1)
    assert 1.5 < counted["rounds"][7]["ms"] / counted["rounds"][0]["ms"] <= 2.2
