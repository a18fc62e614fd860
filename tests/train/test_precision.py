"""Training in bf16 or int16 beside an exact evaluation."""

import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from distill import Document, argmax
from distill.objectives.cross_entropy import SoftCrossEntropy
from distill.runtime.mixed import cpu_forwards
from distill.targets import ReplyWriter
from distill.targets.ends import FrozenHead
from tests import tiny
from train.data.features import TargetFeatures
from train.distributed import replace_forwards


@pytest.mark.parametrize("temperature", [0.5, 0.7])
@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
def test_the_fused_cross_entropy_equals_autograds(dtype, error, temperature):
    torch.manual_seed(0)
    logits = torch.randn(40, 5000).mul(4).add(20).to(dtype).requires_grad_()
    rows = torch.randint(6, (40,))
    weights = torch.rand(40)
    p = torch.randn(6, 5000).mul(4).softmax(-1).index_fill_(0, torch.tensor(2), 0)
    ours = SoftCrossEntropy.apply(logits, logits.argmax(-1), p, rows, temperature)
    plain = -(p[rows] * (logits.float() / temperature).log_softmax(-1)).sum(-1)
    assert_close(ours, plain, atol=1e-4, rtol=error)
    found, expected = (torch.autograd.grad(losses @ weights, logits)[0].float() for losses in (ours, plain))
    assert (found - expected).norm() < error * expected.norm()


def test_a_frozen_head_multiplies_a_blocks_strided_states_as_one_matrix():
    head = FrozenHead(torch.randn(40, 16), "stock")
    states = torch.randn(5, 4, 16).bfloat16()[:, 1:].requires_grad_()
    with torch.autocast("cpu", torch.bfloat16), FlopCounterMode(display=False) as counter:
        head(states)
    assert list(counter.get_flop_counts()["Global"]) == [torch.ops.aten.mm]


def test_the_argmax_of_bf16_is_the_first_largest_whatever_the_signs():
    logits = torch.tensor([[-3, -0.5, -0.5, -torch.inf], [-9, 2, 7, 7], [-torch.inf, -1, -2, 0]]).bfloat16()
    assert argmax(logits).tolist() == [1, 2, 3]
    assert argmax(logits[0]) == 1


@pytest.mark.parametrize("size", [1e-3, 300])
def test_a_cpus_norm_in_bf16_gives_the_outputs_and_gradients_of_fp32(size):
    torch.manual_seed(0)
    norm = LlamaRMSNorm(32)
    norm.weight.data.uniform_(0.5, 2)
    x = torch.randn(2, 9, 32).mul(size).requires_grad_()
    wanted = torch.randn(x.shape) + x.detach() / size

    def results():
        y = norm(x).float()
        return y, *torch.autograd.grad(y, [x, norm.weight], wanted)

    with replace_forwards(cpu_forwards(norm)):
        rounded = results()
    for found, expected in zip(rounded, results(), strict=True):
        assert 0 < (found - expected).norm() < 0.015 * expected.norm()


@pytest.mark.parametrize("rows", [3, 64, 70])
def test_padded_rows_change_neither_outputs_nor_gradients(rows):
    frozen = torch.nn.Linear(24, 8).requires_grad_(False)
    layers = torch.nn.Sequential(torch.nn.Linear(16, 24), frozen)
    x = torch.randn(2, rows, 16, requires_grad=True)

    def results():
        with torch.autocast("cpu", torch.bfloat16):
            y = layers(x)
        return y, *torch.autograd.grad(y.square().sum(), [x, *layers[0].parameters()])

    with (
        replace_forwards(cpu_forwards(layers)),
        mock.patch("torch.nn.functional.linear", wraps=torch.nn.functional.linear) as linear,
    ):
        padded = results()
    assert {len(call.args[0]) % 16 for call in linear.call_args_list} == {0}
    assert_close(padded, results(), atol=0.02, rtol=0.02)


def test_a_step_in_bf16_has_nearly_the_same_loss_and_gradient(model, target, recipe):
    rounded = tiny.load_target(model, training_precision="bf16")
    data = tiny.corpus(target, recipe)
    exact, fast = (tiny.trainer(each, tiny.smooth(recipe), data).step(0) for each in (target, rounded))
    for key in ("train/loss", "train/grad_norm"):
        assert fast[key] == pytest.approx(exact[key], rel=0.1)
        assert fast[key] != exact[key]


@pytest.mark.skipif(not tiny.HAS_INT16, reason="needs AVX2")
@pytest.mark.parametrize("recomputes", [False, True])
def test_steps_in_int16_follow_those_in_fp32(model, target, recipe, recomputes):
    recipe = tiny.smooth(recipe)
    rounded = tiny.load_target(model, training_precision="int16")
    data = tiny.corpus(target, recipe)
    trainers = [tiny.trainer(each, recipe, data, checkpoint_activations=recomputes) for each in (target, rounded)]
    for step in range(2):
        exact, fast = (trainer.step(step) for trainer in trainers)
        for key in ("train/loss", "train/grad_norm"):
            assert fast[key] == pytest.approx(exact[key], rel=0.05 if step else 0.002)
        assert fast["train/grad_norm"] != exact["train/grad_norm"]


@pytest.mark.parametrize("rounded", tiny.ROUNDED)
def test_rounded_replies_are_told_from_exact_ones(model, target, rounded):
    twin = tiny.load_target(model, training_precision=rounded).for_training()
    exact = ReplyWriter(target, tiny.GREEDY, 8).setting
    assert ReplyWriter(twin, tiny.GREEDY, 8).setting == exact | {"products": rounded} != exact


@pytest.mark.parametrize("rounded", tiny.ROUNDED[:1])
def test_rounded_replies_never_serve_an_exact_run_but_exact_ones_serve_both(command, small_job, rounded):
    def shards_after(precision, cache, tests=False):
        settings = f"runtime.training_precision={precision} cache.dir={cache} run.dir={cache}-{precision}"
        brief = f"train.max_steps=1 select.evaluations=1 eval.depths=[2] eval.lookup=false run.test={tests}"
        command("distill", *small_job, *settings.split(), *brief.split())
        return len(list(Path(cache).rglob("*.safetensors")))

    assert shards_after("fp32", "first") == shards_after(rounded, "first") == 2
    assert (shards_after(rounded, "second", tests=True), shards_after("fp32", "second")) == (2, 4)
    report = tiny.read(f"second-{rounded}/report.json")
    assert (report["identical_outputs"], report["runtime"]["precision"]) == (3, "fp32")


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_reading_ahead_starts_no_workers_that_would_slow_the_trainers(target, request):
    def threads():
        return {path.name for path in Path("/proc/self/task").iterdir()}

    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    document = Document((1,) * 4096, (2,))
    features = TargetFeatures(target, ())
    features.store = {document.key: torch.ones(4096, 512, dtype=torch.bfloat16)}
    with ThreadPoolExecutor(1) as reader:
        before = reader.submit(threads).result()
        reader.submit(features.stage, [document] * 4).result()
        assert threads() <= before
