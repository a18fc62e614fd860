"""`pytest -m gpu`: the CUDA paths against the plain ones."""

import json
import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from distill import UserError, log
from distill.drafters.lookup import Lookup
from distill.drafters.proposal import Shape
from distill.runtime.graphs import Graphs
from distill.sampling import Sampler, Sampling
from distill.targets.generation import ReplyWriter
from eval.decode import decode
from tests import architectures, jobs, quantised, tiny

pytestmark = pytest.mark.gpu


def on_gpu(folder, precision="fp32", **runtime):
    return tiny.load_target(folder, device="cuda", precision=precision, **runtime)


def test_graphed_decoding_equals_stock_generate_and_eager_rounds(model, target, recipe, tmp_path):
    """The long prompt's reply outgrows the cache, so the graphs are recorded again on the way."""
    targets = on_gpu(model), on_gpu(model, cuda_graphs=False)
    drafter = tiny.trained(target, recipe, max_steps=20).drafter
    drafts = [tiny.reloaded(drafter, tmp_path, each) for each in targets]
    learnt = tiny.prompts(1)[0]
    long = (learnt * 50)[:248]
    for prompt, shape in [(learnt, Shape(3)), (long, Shape(3, nodes=8))]:
        recordings = Graphs.recordings
        fast, plain = (
            decode(each, prompt, 12, Sampler(tiny.GREEDY), draft, shape)
            for each, draft in zip(targets, drafts, strict=True)
        )
        assert Graphs.recordings > recordings + 2
        assert fast.output_ids == tiny.generate(model, prompt, 12)
        assert fast.rounds == plain.rounds
        assert prompt is long or max(fast.rounds) > 1


def test_a_second_prompt_replays_the_graphs_without_python(model, monkeypatch):
    target = on_gpu(model)
    prompt = tiny.prompts(1)[0]
    first = decode(target, prompt, 20, Sampler(tiny.GREEDY), Lookup(), Shape(3))
    monkeypatch.setattr(target, "decoder", None)
    assert decode(target, prompt, 20, Sampler(tiny.GREEDY), Lookup(), Shape(3)).output_ids == first.output_ids


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma2", {"sliding_window": 6, "attn_logit_softcapping": 0.5}),
        ("qwen3", {}),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}}),
    ],
)
def test_other_kinds_decode_exactly_with_graphs_or_without(tmp_path, kind, settings):
    folder = tiny.save_model(tmp_path, kind, **settings)
    prompt = tiny.prompts(1)[0]
    output = decode(on_gpu(folder), prompt, 30, Sampler(tiny.GREEDY), Lookup(), Shape(3)).output_ids
    assert output == tiny.generate(folder, prompt, 30)


@pytest.mark.parametrize(
    ("quantise", "kind"),
    [(quantised.as_fp8, "qwen3_5_moe_text"), (quantised.as_mxfp4, "gpt_oss")],
)
def test_weights_whose_kernels_are_on_the_hub_load_without_it(tmp_path, caplog, quantise, kind):
    folder = architectures.save(tmp_path / "model", kind)
    exact = quantise(folder, tmp_path / "exact")
    with caplog.at_level("INFO", log.name):
        targets = on_gpu(folder), tiny.load_target(exact)
    ours, theirs = (each.logits(each.prefill(each.new_cache(), range(3, 30)).final).cpu() for each in targets)
    assert_close(ours, theirs, atol=1e-3, rtol=1e-3)
    assert "runtime.hub_kernels=true, which runs code from the Hub, keeps its weights quantised" in caplog.text
    assert ("has recurrent layers" in caplog.text) == (kind != "gpt_oss" and not find_spec("fla"))


@pytest.mark.skipif(not os.environ.get("HF_HUB_OFFLINE"), reason="would fetch kernels")
def test_hub_kernels_that_cannot_be_fetched_are_refused_with_the_fix(model):
    with pytest.raises(UserError, match=r"(?s)Cannot get the Hub's kernels.*Unset runtime.hub_kernels"):
        on_gpu(model, hub_kernels=True)


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_experts_run_under_graphs_and_are_copied_only_where_grouping_would_wait(tmp_path, caplog, precision):
    folder = tiny.save_model(tmp_path, "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16)
    target = on_gpu(folder, precision)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        target.forward(target.new_cache(), torch.ones(1, 4, dtype=torch.long, device="cuda"), [0])
    can_group = precision == "bf16" and torch.cuda.get_device_capability()[0] in (9, 10)
    assert any(event.name == "aten::_grouped_mm" for event in profile.events()) == can_group
    assert "without graphs" not in caplog.text


def test_graphed_reply_writing_equals_the_cpus(model):
    written = []
    for target in (on_gpu(model), tiny.load_target(model)):
        target.stop_tokens = frozenset([7, 11])
        written.append(
            dict(ReplyWriter(target, Sampling(0.8, top_k=8), 20, batch_size=12, taps=(1, 2)).write(tiny.prompts(40)))
        )
    assert written[0].keys() == written[1].keys()
    for document, features in written[0].items():
        assert_close(features, written[1][document], atol=1e-2, rtol=2e-2)


def test_a_training_step_equals_the_cpus(model, target, recipe):
    here, there = (tiny.trainer(each, recipe) for each in (target, on_gpu(model)))
    there.drafter.load_state_dict(here.drafter.state_dict())
    ours = there.step(0)
    theirs = here.step(0)
    for key in ("train/loss", "train/grad_norm"):
        assert ours[key] == pytest.approx(theirs[key], rel=1e-3)


@pytest.mark.parametrize(
    ("drafter", "temperature"),
    [("eagle3", 0), ("eagle3", 0.8), ("lm", 0), ("dflash", 0.8), ("dflash2", 0), ("dspark", 0), ("dspine", 0.8)],
)
def test_the_main_job_runs_in_bf16(command, small_job, drafter, temperature):
    settings = f"drafter={drafter} sampling.temperature={temperature} objective=accept train.max_steps=10"
    settings += " data.limit=4 train.batch_size=4 train.state_weight=0 train.log_every=1"  # Each step has all replies.
    settings += " select.evaluations=1 select.limit=1 eval.limit=1 eval.depths=[2] eval.lookup=false"
    settings += " drafter.layers=1 drafter.depth=3" if drafter.startswith("d") else ""
    command("distill", *small_job, *settings.split(), "runtime.device=auto", "run.dir=run")
    report = json.loads(Path("run/report.json").read_text())
    assert (report["runtime"]["precision"], report["runtime"]["cuda_graphs"]) == ("bf16", True)
    assert report["runtime"]["device"] == torch.cuda.get_device_name()
    rates = [row["train/acceptance_1"] for row in tiny.read("run/metrics.jsonl") if "train/acceptance_1" in row]
    assert rates[-1] > rates[0]


@pytest.mark.parametrize("name", ["eagle3", "dspark"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_flex_attention_and_recomputing_train_as_sdpa_does(model, name, precision):
    plain = tiny.trainer(on_gpu(model, precision), tiny.RECIPES[name])
    flex = tiny.trainer(on_gpu(model, precision, attention="flex"), tiny.RECIPES[name], checkpoint_activations=True)
    for step in range(2):
        ours = flex.step(step)
        theirs = plain.step(step)
        for key in ("train/loss", "train/grad_norm"):
            assert ours[key] == pytest.approx(theirs[key], rel=1e-2 if precision == "fp32" else 0.1)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("setting", ["distributed.fsdp=false", "distributed.fsdp=true", "target.shards=2"])
def test_two_gpus_give_the_losses_of_one(command, small_job, setting):
    job = ["distill", *small_job, "runtime.device=cuda", "runtime.precision=fp32", "train.log_every=1"]
    command(*job, "run.dir=one")
    assert jobs.run(2, *job, setting, "run.dir=two").codes == [0, 0]
    assert jobs.losses("two") == pytest.approx(jobs.losses("one"), rel=1e-2)
