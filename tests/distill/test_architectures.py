"""Today's architectures as targets: on our cache where that is exact, and otherwise on transformers' own."""

from pathlib import Path

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig
from transformers.cache_utils import LinearAttentionCacheLayerMixin

from distill import Sampler, UserError
from distill.drafters import Proposal, Shape
from distill.drafters.lm import LmRecipe
from distill.drafters.mtp import MtpRecipe
from distill.runtime import attention
from distill.targets import ReplyWriter, Target, stored_form
from distill.targets.general import ModelCache
from distill.targets.partial import logit_factor
from eval.decode import decode
from tests import architectures, tiny
from tests.architectures import CURRENT, FAST, OTHERS, WITH_HEADS
from tests.distill import test_drafters as contract


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    root = tmp_path_factory.mktemp("architectures")
    return lambda kind: root / kind if (root / kind).exists() else architectures.save(root / kind, kind)


class Oracle:
    """Proposes the true text up to a different place in each round, and records the taps that it is given."""

    feature_layers = (0, 2)

    def __init__(self, text):
        self.text = text
        self.right = iter([0, 4, 1, 4, 4, 2, 0, 0, 3] * 9)

    def start(self, tokens, features):
        self.length = len(tokens)
        self.taps = [features]
        return self

    def propose(self, shape, sampler):
        true = self.text[self.length : self.length + shape.depth]
        right = next(self.right)
        return Proposal(torch.tensor([(token + (place >= right)) % 64 for place, token in enumerate(true)]))

    def commit(self, tokens, features):
        self.length += len(tokens)
        self.taps.append(features)


@pytest.mark.parametrize("kind", CURRENT | OTHERS)
def test_output_and_taps_survive_rollbacks_batches_and_packing(saved, kind):
    target = tiny.load_target(saved(kind))
    prompts = [*tiny.prompts(2), (7,)]
    assert target.is_general == (kind not in FAST)
    texts = [[*prompt, *tiny.generate(saved(kind), prompt, 26)] for prompt in prompts]
    alone = [torch.cat(target.prefill(target.new_cache(), text[:-1], (0, 2)), -1)[0] for text in texts]
    close = {"atol": 1e-3, "rtol": 1e-3}

    for index in (0, -1):
        run = decode(target, prompts[index], 26, Sampler(tiny.GREEDY), oracle := Oracle(texts[index]), Shape(4))
        assert run.prompt_ids + run.output_ids == texts[index]
        assert run.rounds[:4] == [1, 5, 2, 5]
        assert_close(torch.cat(oracle.taps), alone[index][:, :128], **close)
    assert_close(torch.cat(target.forward_packed([text[:-1] for text in texts], (0, 2)), -1), torch.cat(alone), **close)

    target.stop_tokens = frozenset(texts[0][-12:-11])  # Some rows then end before others.
    steps = []
    for document, features in ReplyWriter(target, tiny.GREEDY, 26, taps=(0, 2)).write(prompts, lambda: steps.append(1)):
        index = prompts.index(document.prompt)
        assert [*document.prompt, *document.reply] == texts[index][: len(document.tokens) + 1]
        assert_close(features, stored_form([alone[index][: len(features)]]), atol=0.02, rtol=0.02)
    assert len(steps) <= 1 + 26


@pytest.mark.parametrize("kind", CURRENT)
def test_each_family_trains_as_it_decodes_and_is_lossless(saved, kind, tmp_path):
    target = tiny.load_target(saved(kind))
    recipes = {name: tiny.RECIPES[name] for name in ("eagle3", "dflash")}
    if kind in WITH_HEADS:
        recipes["mtp"] = MtpRecipe()
    prompt = tiny.prompts(1)[0]
    expected = tiny.generate(saved(kind), prompt, 5)
    for family, recipe in recipes.items():
        data = tiny.corpus(target, recipe, count=2, length=8)
        trainer = tiny.trained(target, recipe, data=data, max_steps=1, batch_size=2)
        draft = tiny.reloaded(trainer.drafter, tmp_path / family, target)
        contract.check_decoding_follows_unroll(trainer, draft)
        assert decode(target, prompt, 5, Sampler(tiny.GREEDY), draft, Shape(3)).output_ids == expected


@pytest.mark.parametrize(
    ("experiment", "kind"),
    [("qwen3p5_9b_mtp", "qwen3_5_text"), ("qwen3p5_9b_dflash", "qwen3_5_text"), ("gpt_oss_20b", "gpt_oss")],
)
def test_the_whole_job_of_each_experiment_runs_on_a_tiny_model(saved, command, job_on_ids, experiment, kind):
    sizes = "replies.max_new_tokens=8 train.batch_size=2 train.max_steps=1 data.name=null data.limit=4 eval.limit=1"
    brief = "select.evaluations=1 select.limit=1 eval.depths=[3] eval.lookup=false sampling.temperature=0 run.dir=run"
    command(
        "distill",
        f"+experiment={experiment}",
        *job_on_ids,
        f"target.model={saved(kind)}",
        *sizes.split(),
        *brief.split(),
    )
    (sample,) = tiny.read("run/samples.jsonl")
    assert sample["output_ids"] == tiny.generate(saved(kind), sample["prompt_ids"], 12, tiny.STOP)
    report = tiny.read("run/report.json")
    assert report["target_path"] == ("fast" if kind in FAST else "general")
    assert ("native" in report) == (kind in WITH_HEADS)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [("gpt_oss", {}), ("deepseek_v3", {}), ("gemma4_text", {}), ("llama4_text", {"attn_temperature_tuning": False})],
)
def test_the_wider_fast_path_serves_trees_and_packing(tmp_path, kind, settings):
    folder = architectures.save(tmp_path / "model", kind, **settings)
    target = tiny.load_target(folder, "stock")
    prompt = tiny.prompts(1)[0]
    text = [*prompt, *tiny.generate(folder, prompt, 24)]
    if kind in ("gemma4_text", "llama4_text"):
        with pytest.raises(UserError, match="cannot describe 2 of its layers"):
            tiny.trainer(target, LmRecipe(layers=2))
    for family, recipe in {"eagle3": tiny.RECIPES["eagle3"], "lm": LmRecipe(layers=4)}.items():
        draft = tiny.reloaded(tiny.trained(target, recipe, max_steps=2).drafter, tmp_path / family, target)
        assert decode(target, prompt, 24, Sampler(tiny.GREEDY), draft, Shape(4, nodes=40)).output_ids == text[-24:]
    packed = target.logits(target.forward_packed([prompt, text], ()).final[len(prompt) :])
    assert_close(packed, target.pretrained.load(attention="eager")(torch.tensor([text])).logits[0], atol=1e-4, rtol=0)


def test_a_rollback_that_leaves_a_trace_is_refused(saved, monkeypatch):
    crop = LinearAttentionCacheLayerMixin.crop

    def keeping_the_state(layer, count):
        states = dict(layer.recurrent_states)
        crop(layer, count)
        layer.recurrent_states = states

    monkeypatch.setattr(LinearAttentionCacheLayerMixin, "crop", keeping_the_state)
    with pytest.raises(UserError, match="not supported as a target: after a rollback, its logits differ"):
        tiny.load_target(saved("qwen3_5_text"))


def test_a_model_that_leaks_when_packed_takes_the_general_path(model, monkeypatch):
    attend = attention.PackedStep.attend
    monkeypatch.setattr(
        attention.PackedStep, "attend", lambda s, *a: attend(attention.PackedStep([sum(s.lengths)]), *a)
    )
    assert tiny.load_target(model, "stock").is_general


def test_a_model_that_reads_its_padding_shares_a_batch_only_at_equal_lengths(saved, monkeypatch):
    begin = ModelCache.begin
    monkeypatch.setattr(ModelCache, "begin", lambda cache, mask=None: begin(cache))
    target = tiny.load_target(saved("lfm2"))
    prompts = [(1, 5, 6), (1, 9), (1, 7, 8)]
    batches = []
    prefill = Target.prefill_rows
    monkeypatch.setattr(
        Target, "prefill_rows", lambda t, c, rows, taps: batches.append(rows) or prefill(t, c, rows, taps)
    )
    for document, _ in ReplyWriter(target, tiny.GREEDY, 8).write(prompts):
        assert list(document.reply) == tiny.generate(saved("lfm2"), document.prompt, 8)
    assert sorted(map(len, batches)) == [1, 2]


@pytest.mark.parametrize(
    ("kind", "settings", "overrides", "cause"),
    [
        ("t5", {}, [], "encoder-decoder"),
        ("vit", {}, [], "does not generate text"),
        ("rwkv", {}, [], "cannot be rolled back"),
        ("qwen3_next", {}, ["eval.tree_nodes=[8]"], "chains and no trees .it has linear_attention layers"),
        ("llama", {}, ["eval.tree_nodes=[8]", "target.general_path=true"], "chains and no trees"),
        ("qwen3_next", {}, ["drafter=lm"], "cannot be a standalone draft"),
        ("qwen3_next", {}, ["drafter=mtp"], "hold no native MTP head"),
        ("llama", {}, ["drafter=mtp"], "has no native MTP head"),
        ("llama", {"quantization_config": {"quant_method": "modelopt"}}, [], "modelopt, which transformers would load"),
        ("llama", {"quantization_config": {"quant_method": "nvfp4"}}, [], "quantised with nvfp4"),
    ],
)
def test_a_dry_run_refuses_from_the_config_alone(command, job_on_ids, kind, settings, overrides, cause):
    AutoConfig.for_model(kind, **settings).save_pretrained("model")
    with pytest.raises(SystemExit, match=cause) as stop:
        command("distill", *job_on_ids, "target.model=./model", "dry_run=true", *overrides)
    assert "login" not in str(stop.value)


def test_a_models_own_factor_on_its_logits_is_found_without_its_layers(saved):
    factors = {kind: logit_factor(AutoConfig.from_pretrained(saved(kind))) for kind in CURRENT | OTHERS}
    assert factors == pytest.approx(dict.fromkeys(factors, 1) | {"falcon_h1": 0.5})


def test_a_tree_is_refused_before_any_reply_if_the_check_at_load_chooses_the_general_path(saved, command, job_on_ids):
    with pytest.raises(SystemExit, match="no trees"):
        command("distill", *job_on_ids, f"target.model={saved('bloom')}", "eval.tree_nodes=[4]", "run.dir=run")
    assert not Path("run/corpus.safetensors").exists()
