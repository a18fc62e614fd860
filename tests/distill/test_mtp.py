"""The target's native head: read from its files, run as the engines run it, and written back in the same form."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import draftsmith
from conf.compose import compose_config
from distill import Sampler, UserError, write_json
from distill.drafters import Shape, load_draft, saved_traits
from distill.drafters.loading import extract_native
from distill.drafters.mtp import MtpRecipe
from distill.engines import engines
from distill.targets import Pretrained
from eval.decode import decode
from eval.inputs import Inputs
from tests import architectures, quantised, served, tiny
from tests.distill import test_drafters as contract


def reference(folder, kind, scratch):
    """The head as a stock model of one layer, and the function that makes that layer's input."""
    weights = load_file(folder / "model.safetensors")
    config = tiny.read(folder / "config.json")
    is_qwen = kind.startswith("qwen")
    own = {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    layer = "model.layers.4."
    names = ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    fc, *norms, last = (weights.get(f"{layer}{name}.weight") for name in names)
    if is_qwen:
        layer = "mtp.layers.0."
        names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        fc, *norms, last = (weights[f"mtp.{name}.weight"] for name in names)
    own |= {key: config[key][3:] for key in ("layer_types", "mlp_layer_types", "indexer_types") if config.get(key)}
    tensors = {name.replace(layer, "model.layers.0."): x for name, x in weights.items() if name.startswith(layer)}
    tensors |= {name: weights[name] for name in ("model.embed_tokens.weight", "lm_head.weight")}
    scratch.mkdir()
    save_file(tensors | {"model.norm.weight": last.clone()}, scratch / "model.safetensors")
    (scratch / "config.json").write_text(json.dumps(config | own | {"index_topk": 64}))
    model = AutoModelForCausalLM.from_pretrained(scratch)

    def run(tokens, states):
        embedded = model.model.embed_tokens(torch.tensor(tokens))
        embedded[0] *= is_qwen
        pairs = zip((embedded, states), norms, strict=True)
        normed = [torch.rms_norm(x, [64], w + is_qwen, config["rms_norm_eps"]) for x, w in pairs]
        state = model.model(inputs_embeds=(torch.cat(normed, -1) @ fc.T)[None]).last_hidden_state[0, -1:]
        return state, model.lm_head(state)[0]

    return run


@torch.no_grad()
@pytest.mark.parametrize("kind", [kind for kind in architectures.WITH_HEADS if kind != "nemotron_h"])
def test_each_depth_reads_the_normed_state_and_the_keys_of_depth_0(tmp_path, kind):
    folder = architectures.save(tmp_path / "model", kind)
    target = tiny.load_target(folder)
    run = reference(folder, kind, tmp_path / "head")
    text = list(range(5, 20))
    draft = load_draft(extract_native(target.pretrained, tmp_path), target)
    states = target.pretrained.load().model(torch.tensor([text[:11]])).last_hidden_state[0]
    sampler = contract.Forced(draft, text[12:])
    draft.start(text[:12], target.prefill(target.new_cache(), text[:11], draft.feature_layers).taps[0]).propose(
        Shape(3), sampler
    )
    for depth, logits in enumerate(sampler.seen):
        state, expected = run(text[1 : 12 + depth], states)
        assert_close(logits, expected, atol=2e-4, rtol=1e-4)
        states = torch.cat([states, state])


@pytest.mark.parametrize("kind", ["qwen3_5_moe_text", "nemotron_h", "glm_moe_dsa"])
def test_a_tuned_head_keeps_the_targets_names_and_leaves_the_target_alone(tmp_path, kind):
    folder = architectures.save(tmp_path / "model", kind)
    before = (folder / "model.safetensors").read_bytes()
    target = tiny.load_target(folder)
    contract.test_neither_the_future_nor_a_packed_neighbour_moves_a_prediction(target, MtpRecipe())
    tiny.reloaded(tiny.trained(target, MtpRecipe()).drafter, tmp_path / "head", target)
    shipped, tuned = (load_file(each / "model.safetensors") for each in (folder, tmp_path / "head"))
    own = {name for name in shipped if name.startswith(("mtp.", "model.layers.4."))}
    changed = {name for name, tensor in tuned.items() if not torch.equal(tensor, shipped[name])}
    assert len(tuned.keys() - own) == 3  # The embedding, the last norm and the head.
    frozen = ("indexer", "embed_tokens", "shared_head.head", "correction_bias")
    assert changed == {name for name in own if not any(part in name for part in frozen)}
    assert (folder / "model.safetensors").read_bytes() == before


@pytest.mark.parametrize("recipe", [MtpRecipe(), MtpRecipe(lora_rank=8)], ids=["full", "lora"])
def test_tuning_raises_the_accept_length_also_with_trees(tmp_path, recipe):
    target = tiny.load_target(architectures.save(tmp_path / "model", "deepseek_v3"))
    data = tiny.corpus(target, recipe, count=2, length=13)
    tuned = tiny.trained(target, recipe, data=data, max_steps=40, batch_size=2, greedy_temperature=0.05).drafter
    drafts = (
        load_draft(extract_native(target.pretrained, tmp_path), target),
        tiny.reloaded(tuned, tmp_path / "d", target),
    )
    for shape in (Shape(3), Shape(3, nodes=6)):
        before, after = (decode(target, data.documents[0].prompt, 13, Sampler(tiny.GREEDY), d, shape) for d in drafts)
        assert tuple(before.output_ids) == tuple(after.output_ids) == data.documents[0].reply
        assert len(after.rounds) <= 5 < 9 <= len(before.rounds)


def test_a_head_from_the_base_model_is_saved_with_the_fine_tunes_embedding(tmp_path):
    base = tiny.load_target(architectures.save(tmp_path / "base", "qwen3_5_text"))
    tuned = tiny.load_target(architectures.save(tmp_path / "tuned", "qwen3_5_text", head=False, seed=3))
    MtpRecipe(init=extract_native(base.pretrained, tmp_path)).build(tuned, None).save(tmp_path)
    saved = load_file(tmp_path / "model.safetensors")
    assert_close(
        [saved["model.embed_tokens.weight"], saved["lm_head.weight"]], [tuned.embedding.weight, tuned.head_weight]
    )


def test_it_trains_in_bf16(tmp_path):
    target = tiny.load_target(architectures.save(tmp_path, "qwen3_5_moe_text"), training_precision="bf16")
    trainer = tiny.trainer(target, MtpRecipe(), checkpoint_activations=True, batch_size=6)
    assert trainer.step(0)["train/loss"] > [trainer.step(step) for step in (1, 2, 3)][-1]["train/loss"]


def test_the_head_of_an_fp8_target_is_saved_as_fp8(tmp_path):
    folder = architectures.save(tmp_path / "model", "qwen3_5_text")
    exact = quantised.as_fp8(folder, tmp_path / "exact")
    target = tiny.load_target(folder)
    twin = tiny.load_target(exact)
    assert_close(MtpRecipe().new(target, None).state_dict(), MtpRecipe().new(twin, None).state_dict())
    tuned = tiny.trained(target, MtpRecipe()).drafter
    tuned.save(tmp_path)
    shipped, saved = (load_file(each / "model.safetensors") for each in (folder, tmp_path))
    assert all((shipped[name].dtype, shipped[name].shape) == (x.dtype, x.shape) for name, x in saved.items())
    again = MtpRecipe(init=str(tmp_path)).build(target, None)
    assert_close(again.state_dict(), tuned.state_dict(), rtol=0.07, atol=1e-3)


def test_every_command_takes_or_shows_the_native_head(tmp_path, command, small_job, monkeypatch):
    folder = served.save_target(tmp_path / "model", "qwen3_5_text")
    brief = (
        "select.evaluations=1 select.limit=1 eval.limit=1 eval.max_new_tokens=6 replies.max_new_tokens=8 data.limit=4"
    )
    job = [*small_job, f"target.model={folder}", "eval.depths=[3]", *brief.split()]
    deepening = "drafter.depth=2", "train.max_steps=4", "train.log_every=1"
    command("eval", *job, "draft=native", "run.dir=alone")
    command("distill", *job, "drafter=mtp", "run.dir=tuned", "eval.incumbent=native", *deepening)
    steps = [row for row in tiny.read("tuned/metrics.jsonl") if "train/loss" in row]
    assert [sum(key.startswith("train/acceptance_") for key in row) for row in steps] == [2, 2, 2, 3]
    alone = tiny.read("alone/report.json")
    tuned = tiny.read("tuned/report.json")
    assert alone["identical_outputs"] == 1
    assert "native" not in alone
    assert tuned["native"]["draft"] == tuned["incumbent"]["draft"] == alone["draft"]
    assert "the target&#39;s native head" in (tmp_path / "tuned/report.html").read_text()

    monkeypatch.setattr("train.plan.REPEATS", 1)
    plan = draftsmith.plan(*job, "plan.max_batch=2")
    assert [row["draft"] for row in plan["free"]] == ["native", "lookup"]
    assert "mtp" in {row["drafter"] for row in plan["drafts"]}
    assert plan["refused"].keys() == {"lm"}
    assert draftsmith.load("native", folder).generate("a token", 6).output_ids

    for form in ("gguf", "native"):
        command("export", "draft=tuned", f"format={form}", "run.dir=export")
    assert json.loads(served.from_card("export/native", "vLLM")[-1])["method"] == "mtp"
    assert "NEXTN" in served.from_card("export/native", "SGLang")
    assert "draft-mtp" in served.from_card("export/gguf", "llama.cpp")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w.pop("mtp.norm.weight"), "lacks mtp.norm.weight"),
        (lambda w: w.update({"mtp.extra.weight": torch.ones(1)}), "unknown tensors: mtp.extra"),
        (lambda w: w.update({"mtp.fc.weight": torch.ones(64, 64)}), "misshapen"),
        (lambda w: w.update({"mtp.layers.1.mlp.up_proj.weight": torch.ones(1)}), "several MTP layers"),
        (lambda w: w.update({"mtp.fc.weight_packed": torch.ones(1)}), "quantised otherwise"),
    ],
)
def test_a_head_that_cannot_be_read_whole_is_refused(tmp_path, change, cause):
    folder = architectures.save(tmp_path / "model", "qwen3_5_text")
    target = tiny.load_target(folder)
    other = shutil.copytree(folder, tmp_path / "other")
    change(weights := load_file(other / "model.safetensors"))
    save_file(weights, other / "model.safetensors")
    with pytest.raises(UserError, match=cause):
        load_draft(extract_native(Pretrained(str(other)), tmp_path), target)


@pytest.mark.parametrize(("kind", "cause"), [("qwen3_5_text", "unknown tensors"), ("deepseek_v4", "known here")])
def test_a_head_that_cannot_be_read_is_left_out_of_the_rivals_with_a_warning(tmp_path, caplog, kind, cause):
    folder = architectures.save(tmp_path / "model", kind)
    save_file(load_file(path := folder / "model.safetensors") | {"mtp.extra.weight": torch.ones(1)}, path)
    assert Inputs(compose_config([f"target.model={folder}", f"cache.dir={tmp_path}"], {})).native is None
    assert cause in caplog.text


def test_engines_refuse_a_head_that_is_quantised_otherwise_than_its_target(tmp_path):
    plain = Pretrained(str(architectures.save(tmp_path / "model", "qwen3_5_text")))
    other = shutil.copytree(plain.name, tmp_path / "other")
    write_json(
        other / "config.json", tiny.read(other / "config.json") | {"quantization_config": {"quant_method": "fp8"}}
    )
    traits = saved_traits(extract_native(plain, tmp_path), plain)
    limits = [engines()["vllm"].limits(traits, each, 3) for each in (plain, Pretrained(str(other)))]
    assert ["quantised otherwise" in " ".join(each.refused) for each in limits] == [False, True]
