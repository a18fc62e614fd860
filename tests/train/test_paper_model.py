"""The model of a GPU, held against what one H100 measured and against the stand-in's counts."""

import json
import os
import subprocess
import sys
import tarfile
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench import fullsize
from bench.standin.shapes import save_config
from bench.synthetic import with_derived
from conf.compose import compose_config
from distill import Document
from distill.targets.outline import Outline
from tests.released.commands import FIRST
from train.derive.facts import Devices
from train.paper.device import PaperTarget, on_paper
from train.paper.gpus import GPUS, HOST_BYTES
from train.paper.training import paper_step, worst_peak

H100 = GPUS["h100"]
RELEASED = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def modelled(tmp_path_factory):
    """The seconds of `bench.gpu`'s cases on paper. The step has changed since, so the first release's code runs."""
    folder = tmp_path_factory.mktemp("paper")
    with tarfile.open(RELEASED / f"source-{FIRST}.tar.xz") as archive:
        archive.extractall(folder / "source", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
    command = [sys.executable, RELEASED / "time_on_paper.py", save_config("8b", folder / "8b")]
    subprocess.run(command, cwd=folder, env=os.environ | {"PYTHONPATH": str(folder / "source")}, check=True)
    return json.loads((folder / "seconds.json").read_text())


def recorded(row):
    """Return the figures in a row of docs/results.md's section on the GPU."""
    section = (Path(__file__).parents[2] / "docs/results.md").read_text().partition("## On a GPU")[2]
    line = next(line for line in section.splitlines() if line.startswith(f"| {row} |"))
    return [float(cell.replace(",", "")) for cell in line.split("|")[2:-1]]


@pytest.mark.slow
@pytest.mark.parametrize(("row", "case"), [("Ours", "replayed pass"), ("Ours without CUDA graphs", "launched pass")])
def test_the_targets_passes_take_what_an_h100_took(modelled, row, case):
    """The bandwidth and a launch's time are fitted to these, so this tests only how the meter counts."""
    assert [1e3 * modelled[f"{case} of {width}"] for width in (1, 8)] == pytest.approx(recorded(row), rel=0.25)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["eagle3", "dflash", "dspark"])
def test_training_and_drafting_take_what_an_h100_took(modelled, family):
    """No constant is fitted to these."""
    tokens_per_second, _, drafting_ms = recorded(f"`{family}`")
    assert modelled[f"{family} step"] == pytest.approx(8 * 1024 / tokens_per_second, rel=0.25)
    assert 1e3 * modelled[f"{family} drafting"] == pytest.approx(drafting_ms, rel=0.25)


@pytest.mark.slow
def test_replies_take_what_an_h100_took(modelled):
    """There were two batches of 256 prompts of 128 tokens, with replies of 256. `HOST_BYTES` is fitted to this."""
    steps = sum(128 * modelled[f"step of 256 replies over {keys} keys"] for keys in (256, 384))
    keeping = 512 * 384 * 4 * 4096 * 2 / HOST_BYTES  # Three taps, and the final state.
    seconds = 16 * modelled["prefill of 32 prompts"] + 2 * steps + keeping
    assert seconds == pytest.approx(512 * 256 / 6800, rel=0.25)


def test_the_meter_counts_bytes_and_products_as_a_gpu_has_them():
    with on_paper(compose_config([]), H100) as runtime:
        meter = runtime.meter
        layer = torch.nn.Linear(8192, 8192, bias=False)
        rows = torch.empty(4096, 8192, device="meta")
        resting = meter.live
        began = runtime.clock()
        with runtime.autocast():
            result = layer(rows)
        seconds = runtime.clock() - began
        assert result.dtype == torch.bfloat16
        del result
        assert meter.live == resting == 4 * (8192 + 4096) * 8192
        assert meter.peak - resting == 2 * (8192 + 2 * 4096) * 8192  # Both casts, and the result.
        assert 1 < seconds / (2 * 4096 * 8192**2 / H100.flops) < 1.4
        meter.reset_peak()
        heads = rows.view(1, 64, 4096, 128)
        F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
        assert meter.peak - resting < 1.1 * rows.nbytes  # No scores are kept.
    assert not torch.nn.Linear(2, 2).weight.is_meta


@pytest.fixture(scope="module")
def stand_in(request):
    """The counts of the cases that are being tested, which one process makes."""
    tests = [item for item in request.session.items if item.originalname == "test_memory_is_the_stand_ins"]
    names = [item.callspec.params["name"] for item in tests]
    return dict(zip(names, fullsize.count([replace(fullsize.CASES[name], depths=()) for name in names]), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", fullsize.CASES)
def test_memory_is_the_stand_ins(name, stand_in, tmp_path):
    case = fullsize.CASES[name]
    counted = stand_in[name]
    folder = str(save_config(case.target, tmp_path))
    config = compose_config([*case.overrides.split(), f"target.model={folder}"])
    if case.prompts:
        config = with_derived(config, case.prompts, Devices(is_gpu=True, memory_gb=H100.memory_gb))
    assert {key: each.value for key, each in config.derived.items()} == counted["derived"]
    with on_paper(config, H100) as runtime:
        target = PaperTarget(Outline(folder), runtime, shards=1, general=False)
        held = runtime.meter.live / 1e9
        if case.is_worst:
            peak = worst_peak(config, target, (config.data.max_prompt_tokens, config.reply_tokens))
        else:
            config.train.batch_size = case.documents
            peak = paper_step(config, target, Document((5,) * case.prompt_tokens, (6,) * case.reply_tokens)).peak_bytes
    print(f"{name}: on paper {peak / 1e9:.1f} GB, on the stand-in {counted['step']['peak_gb']:.1f}")
    assert held == pytest.approx(counted["target_gb"], rel=0.01)
    # The target's weights, which are easy to count, would hide an error in all else.
    assert peak / 1e9 - held == pytest.approx(counted["step"]["peak_gb"] - held, rel=0.1)
