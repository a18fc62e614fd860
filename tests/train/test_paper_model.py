"""The model of a GPU, held against what one H100 measured and against the stand-in's counts."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from bench import fullsize
from bench.standin.shapes import save_config
from conf.compose import compose_config
from distill import Document
from distill.targets.outline import Outline
from tests import tiny
from train.paper.device import PaperTarget, on_paper
from train.paper.gpus import GPUS, HOST_BYTES, LAUNCH_SECONDS
from train.paper.meter import Clock
from train.paper.operators import Work
from train.paper.training import paper_step

H100 = GPUS["h100"]
# The step has changed since the H100 ran it, so the plan's meter counted `bench.gpu`'s cases on the earlier code.
# A row is [kernels, whether the host launches them, FLOPs, bytes, whether they attend].
OPERATORS = tiny.read(Path(__file__).with_name("h100_operators.json"))


def modelled(case, graphs=True):
    clock = Clock(H100)
    for count, is_launched, *work in OPERATORS[case]:
        with clock.launching(LAUNCH_SECONDS if is_launched or not graphs else 0.0):
            for _ in range(count):
                clock.run(Work(*work))
    return clock.wait()


def recorded(row):
    """Return the figures in a row of docs/results.md's section on the GPU."""
    section = (Path(__file__).parents[2] / "docs/results.md").read_text().partition("## On a GPU")[2]
    line = next(line for line in section.splitlines() if line.startswith(f"| {row} |"))
    return [float(cell.replace(",", "")) for cell in line.split("|")[2:-1]]


@pytest.mark.parametrize(("row", "graphs"), [("Ours", True), ("Ours without CUDA graphs", False)])
def test_the_targets_passes_take_what_an_h100_took(row, graphs):
    times = [1e3 * modelled(f"pass of {width}", graphs) for width in (1, 8)]
    assert times == pytest.approx(recorded(row), rel=0.25)


@pytest.mark.parametrize("family", ["eagle3", "dflash", "dspark"])
def test_training_and_drafting_take_what_an_h100_took(family):
    tokens_per_second, _, drafting_ms = recorded(f"`{family}`")
    assert modelled(f"{family} step") == pytest.approx(8 * 1024 / tokens_per_second, rel=0.25)
    assert 1e3 * modelled(f"{family} drafting") == pytest.approx(drafting_ms, rel=0.25)


def test_replies_take_what_an_h100_took():
    """There were two batches of 256 prompts of 128 tokens, with replies of 256 tokens, and three taps were kept."""
    steps = sum(128 * modelled(f"step of 256 replies over {keys} keys") for keys in (256, 384))
    keeping = 512 * 384 * 4 * 4096 * 2 / HOST_BYTES
    seconds = 16 * modelled("prefill of 32 prompts") + 2 * steps + keeping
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


# The cases whose overrides are all their settings, so that both sides count the same step.
CASES = {name: case for name, case in fullsize.CASES.items() if not case.prompts}


@pytest.fixture(scope="module")
def stand_in():
    cases = [replace(case, depths=()) for case in CASES.values()]
    return dict(zip(CASES, fullsize.count(cases), strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_memory_is_the_stand_ins(name, stand_in, tmp_path):
    case = CASES[name]
    counted = stand_in[name]
    folder = str(save_config(case.target, tmp_path))
    config = compose_config([*case.overrides.split(), f"target.model={folder}", f"train.batch_size={case.documents}"])
    with on_paper(config, H100) as runtime:
        target = PaperTarget(Outline(folder), runtime, shards=1, general=False)
        held = runtime.meter.live / 1e9
        step = paper_step(config, target, Document((5,) * case.prompt_tokens, (6,) * case.reply_tokens))
    print(f"{name}: on paper {step.peak_bytes / 1e9:.1f} GB, on the stand-in {counted['step']['peak_gb']:.1f}")
    assert held == pytest.approx(counted["target_gb"], rel=0.01)
    # The target's weights, which are easy to count, would hide an error in all else.
    assert step.peak_bytes / 1e9 - held == pytest.approx(counted["step"]["peak_gb"] - held, rel=0.1)
