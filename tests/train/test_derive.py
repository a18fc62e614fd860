"""What a user leaves unset is derived from plain facts, shown with its reason, and kept by the run."""

import logging
from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

import draftsmith
from bench.fullsize import Case, count
from bench.standin.shapes import TARGETS, save_config
from conf.compose import compose_config, is_shipped
from conf.keys import flatten, unset_keys
from conf.overrides import user_choices
from conf.runs import derived_record, restore_settings, run_folder, run_settings
from distill.run import RunFolder
from eval.inputs import Inputs
from eval.stored import reach_block_depth
from tests import jobs, tiny
from tests.conf.test_config import content, options
from train.derive import derive, recipe_lines, show_recipe, with_placement, with_recipe
from train.derive.facts import Devices, Facts

CPU = Devices(is_gpu=False, memory_gb=0)
H100 = Devices(is_gpu=True, memory_gb=85)
NODE = replace(H100, count=8)
SIZES = {"used": {"training": 5000}, "lengths": {"prompts": {"median": 500}}}
SMALL = {"model_type": "llama", "vocab_size": 49152, "head_dim": 64, "tie_word_embeddings": True}
SHAPES = TARGETS | {
    "135m": SMALL | {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30},
    "1.7b": SMALL | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 24},
}
SHAPES["135m"] |= {"num_attention_heads": 9, "num_key_value_heads": 3}


def facts_of(name, devices, prompts=500_000, **more):
    return Facts(AutoConfig.for_model(**SHAPES[name]), devices, prompts=prompts, typical_prompt=100, **more)


def derived(name, devices, *overrides, **facts):
    return derive(compose_config(overrides), facts_of(name, devices, **facts))


@pytest.mark.parametrize(("name", "gigabytes"), [("4b", 8.0), ("8b", 16.4), ("30b", 61.1), ("70b", 141.1)])
def test_the_targets_size_follows_from_its_config(name, gigabytes):
    assert facts_of(name, H100).target_bytes / 1e9 == pytest.approx(gigabytes, rel=0.01)


def test_a_large_run_gets_about_the_published_recipe():
    config = derived("8b", NODE)
    assert (config.train.batch_size, config.train.max_anchors, config.reply_tokens) == (256, 512, 2048)
    assert (config.drafter.depth, config.drafter.vocab_size, config.drafter.mlp_size) == (7, 32000, None)
    assert 6e-4 <= config.train.lr <= 1.2e-3
    dspark = derived("4b", NODE, "drafter=dspark", "train.optimizer=adamw", "train.epochs=10", prompts=1_300_000)
    assert (dspark.train.batch_size, dspark.drafter.layers) == (512, 5)
    assert dspark.train.lr == pytest.approx(6e-4, rel=0.2)


@pytest.mark.parametrize(
    ("name", "devices", "overrides", "depth", "depths"),
    [
        ("8b", NODE, [], 15, [3, 5, 7, 11, 15]),
        ("8b", NODE, ["serve.concurrency=[16,64]"], 7, [3, 5, 7]),
        ("8b", NODE, ["train.minutes=600"], 7, [3, 5, 7]),
        ("8b", NODE, ["eval.depths=[7]"], 7, [7]),
        ("8b", NODE, ["drafter.depth=7"], 7, [3, 5, 7]),
        ("8b", NODE, ["drafter.window=12"], 7, [3, 5, 7]),
        ("30b", NODE, [], 7, [3, 5, 7]),
        ("135m", CPU, [], 7, [3, 5, 7]),
        ("135m", CPU, ["train.minutes=1"], 7, [3, 5, 7]),
        ("135m", CPU, ["drafter.depth=15"], 15, [3, 5, 7, 11, 15]),
    ],
)
def test_a_block_of_16_is_trained_where_it_pays_and_selection_reaches_it(name, devices, overrides, depth, depths):
    config = derived(name, devices, "drafter=dflash", *overrides)
    assert (config.drafter.depth, config.eval.depths) == (depth, depths)


def test_a_stored_block_is_evaluated_up_to_its_own_depth_unless_the_user_chooses(model, target, tmp_path):
    recipe = replace(tiny.RECIPES["dflash"], depth=15, copy_heads=False)
    recipe.build(target, tiny.corpus(target, recipe)).save(tmp_path)

    def depths(*overrides):
        inputs = Inputs(compose_config([f"target.model={model}", *overrides]))
        return reach_block_depth([str(tmp_path), "lookup"], inputs).config.eval.depths

    assert depths() == [3, 5, 7, 11, 15]
    assert depths("eval.depths=[3,5,7]") == [3, 5, 7]


def test_a_short_run_on_a_cpu_gets_a_small_draft_and_a_rate_by_its_width():
    narrow, wide = (derived(name, CPU, prompts=1280, typical_reply=111) for name in ("135m", "1.7b"))
    assert (narrow.drafter.vocab_size, narrow.drafter.depth, narrow.drafter.mlp_size) == (4096, 2, None)
    assert (wide.drafter.heads, wide.drafter.mlp_size, wide.train.muon_block) == (8, 1536, 256)
    assert narrow.train.muon_block == 256
    assert derived("135m", CPU, "drafter=dflash", prompts=1280, typical_reply=111).train.muon_block == 256
    assert derived("135m", CPU, "drafter=dflash", prompts=500_000).train.muon_block is None
    assert 1.5 < narrow.train.lr / wide.train.lr < 3.5
    assert derived("135m", CPU, prompts=6720, typical_reply=111).drafter.vocab_size == 6144


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ("serve.engine=vllm", (True, True)),
        ("serve.engine=sglang drafter.fc_norm=false", (False, True)),
        *((each, (False, False)) for each in ("", "serve.engine=llama.cpp", "serve.engine=vllm drafter.init=saved")),
    ],
)
def test_a_new_draft_gets_the_extra_norms_only_for_an_engine_that_serves_them(overrides, expected):
    recipe = derived("8b", H100, *overrides.split()).drafter
    assert (recipe.fc_norm, recipe.norm_output) == expected


def test_a_budget_sizes_the_recipe_in_place_of_the_data():
    assert derived("135m", CPU, "run.minutes=10").train.batch_size == 8
    assert derived("135m", CPU).train.batch_size == 256


@pytest.mark.parametrize(
    ("name", "devices", "prompts", "overrides", "count"),
    [
        ("135m", CPU, 192, [], 18),
        ("135m", replace(CPU, has_bf16=False), 192, [], 8),
        ("1.7b", CPU, 192, [], 1),
        ("135m", CPU, 6720, [], 1),
        ("135m", CPU, 6720, ["run.minutes=60"], 6),
        ("135m", CPU, 24, ["train.max_steps=10"], 1),
        ("8b", H100, 500, [], 20),
        ("8b", NODE, 500_000, [], 1),
        ("8b", H100, 500, ["replies.source=logged"], 1),
    ],
)
def test_few_prompts_get_as_many_replies_as_are_affordable(name, devices, prompts, overrides, count):
    assert derived(name, devices, *overrides, prompts=prompts, typical_reply=111).replies_per_prompt == count


def test_prompts_with_images_get_one_reply():
    assert derived("135m", CPU, prompts=192, has_images=True).replies_per_prompt == 1


def test_a_budget_buys_more_epochs_where_replies_cost_more():
    whole_steps = "run.minutes=60", "sampling.temperature=1"  # With no shortlist.
    cheap, dear = (derived(name, CPU, *whole_steps, prompts=5000).train.epochs for name in ("135m", "1.7b"))
    assert 2 <= cheap < dear <= 4
    assert derived("1.7b", CPU, "run.minutes=60", "train.epochs=3").train.epochs == 3


def test_a_warm_start_gets_a_far_lower_rate_and_keeps_its_shape():
    warm = derived("8b", H100, "drafter.init=saved", prompts=5000)
    assert warm.train.lr < derived("8b", H100, prompts=5000).train.lr / 5
    assert derived("135m", CPU, "drafter.init=saved", prompts=500).train.lr == 2e-4
    assert not [key for key in warm.derived if key.startswith("drafter.")]


def test_every_gpu_gets_work():
    assert derived("8b", NODE, prompts=5000).train.batch_size >= 6 * 8
    assert derived("8b", H100, "replies.per_prompt=1", prompts=5000).train.batch_size == 16


@pytest.mark.parametrize(
    ("facts", "overrides", "tokens"),
    [
        ({}, [], 2048),
        ({"thinks": True}, [], 4096),
        ({"long_reply": 5000}, [], 8192),
        ({"context": 4096, "longest_prompt": 3000}, [], 2048),
        ({"thinks": True}, ["eval.max_new_tokens=100"], 100),
        ({}, ["+experiment=quickstart"], 96),
        ({}, ["+experiment=qwen3_8b"], 2048),
    ],
)
def test_replies_get_the_room_that_they_need(facts, overrides, tokens):
    assert derived("8b", H100, *overrides, **facts).reply_tokens == tokens


def test_logged_replies_are_not_cut():
    assert derived("8b", H100, "replies.source=logged").replies.max_new_tokens is None


@pytest.mark.parametrize(("name", "heads"), [("70b", 8), ("8b", 8), ("30b", 4), ("135m", 9)])
def test_the_drafts_heads_are_grouped_as_the_targets_unless_that_leaves_too_few_channels(name, heads):
    assert derived(name, H100).drafter.kv_heads == heads


def test_micro_batches_shrink_with_the_memory_that_the_target_and_the_family_leave():
    cases = ("8b", "eagle3"), ("30b", "dflash")
    roomy, tight = (derived(name, H100, f"drafter={family}").train.micro_batch_anchors for name, family in cases)
    assert roomy == 2048
    assert tight <= 512


@pytest.mark.slow
@pytest.mark.compiler
def test_a_block_draft_with_the_derived_micro_batch_fits_beside_a_mixture_of_experts():
    family = "drafter=dflash", "drafter.mask_token_id=0"
    sizes = [
        line.partition(": ")[0] for line in recipe_lines(derived("30b", H100, *family)) if "batch_size" not in line
    ]
    (counted,) = count([Case("30b", " ".join([*family, *sizes]), prompt_tokens=100, reply_tokens=925)])
    assert counted["step"]["peak_gb"] < 0.9 * H100.memory_gb


def test_an_idle_batch_is_warned_of(model, monkeypatch, caplog):
    monkeypatch.setattr(Devices, "present", lambda runtime: NODE)
    for size, warns in ((64, False), (8, True)):
        show_recipe(Inputs(compose_config([f"target.model={model}", f"train.batch_size={size}"])), SIZES)
        assert ("leave 8 GPUs mostly idle" in caplog.text) == warns


def test_a_target_that_leaves_no_room_goes_into_an_engine():
    config = derived("70b", replace(H100, count=4))
    assert (config.features.mode, config.features.devices, config.replies.source) == ("engine", 4, "server")
    assert config.server.concurrency == 256
    assert derived("30b", H100).features.mode == "auto"
    assert derived("70b", H100, "target.shards=4").features.mode == "auto"
    assert derived("70b", H100, "features.mode=online").features.mode == "online"


def test_a_quantised_target_counts_as_unpacked_here_and_as_stored_in_an_engine(tmp_path):
    folder = save_config("70b", tmp_path, quantization_config={"quant_method": "fp8"})
    inputs = with_placement(Inputs(compose_config([f"target.model={folder}"])), H100)
    assert inputs.ends_only
    assert "141 GB" in inputs.config.derived["features.mode"].reason
    assert inputs.config.features.devices == 2


def test_a_key_that_the_user_or_a_preset_sets_wins_even_at_its_default():
    plain = compose_config([])
    everything = derived("1.7b", CPU, prompts=5000).derived | derived("8b", NODE).derived
    own = {key: flatten(plain)[key] for key in everything} | {"train.lr": 0.5, "replies.max_new_tokens": 9}
    own["replies.per_prompt"] = 2
    for facts in (facts_of("1.7b", CPU, prompts=5000), facts_of("8b", NODE)):
        config = derive(compose_config([], own), facts)
        assert not config.derived
        assert own.items() <= flatten(config).items()
    assert derived("135m", CPU, "drafter=eagle3_narrow", prompts=6720).drafter.vocab_size == 2048


def test_no_shipped_preset_sets_a_derived_key_to_its_default():
    """Such a key would count as unset."""
    for group, choice in (("experiment", "+experiment"), ("drafter", "drafter")):
        for name in filter(lambda name: is_shipped(group, name), options(group)):
            assert not content(group, name)[1].keys() & unset_keys(compose_config([f"{choice}={name}"])), name


@pytest.mark.parametrize(("arguments", "tokens"), [({}, 4096), ({"enable_thinking": False}, 2048)])
def test_the_template_says_whether_the_model_thinks(tmp_path, arguments, tokens):
    model = tiny.save_model(tmp_path, max_position_embeddings=8192)
    template = tmp_path / "thinking.jinja"
    template.write_text(
        "{% for m in messages %}{{ m.content }}{% endfor %}"
        "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}"
    )
    config = compose_config([f"target.model={model}", f"data.template={template}"], {"data.template_args": arguments})
    inputs = with_placement(Inputs(config), H100)
    assert inputs.renderer.max_tokens == 4096
    inputs = with_recipe(inputs, {"used": {"training": 9}}, H100)
    assert inputs.config.reply_tokens == tokens


def test_the_prompts_limit_leaves_room_for_the_derived_reply(tmp_path):
    inputs = Inputs(compose_config([f"target.model={tiny.save_model(tmp_path, max_position_embeddings=1000)}"]))
    assert inputs.renderer.max_tokens == 1000 - 256
    assert with_recipe(inputs, {"lengths": {"prompts": {"max": 300}}}, H100).renderer.max_tokens == 500


def test_derived_values_fit_the_users_own():
    assert derived("1.7b", CPU, "drafter.kv_heads=16", prompts=500).drafter.heads == 16
    with pytest.raises(draftsmith.UserError, match=r"needs vLLM\. Set train\.minutes"):
        derived("70b", H100, "run.minutes=60")


@pytest.mark.parametrize("choice", ["seed=0", "features.mode=online", "target.shards=4"])
def test_a_run_keeps_its_derived_engine_until_the_user_places_the_target(tmp_path, choice):
    config = derived("70b", H100)
    begun = {"settings": run_settings(compose_config([])), "weights": "", "config": flatten(config)}
    RunFolder(tmp_path).write("settings.json", begun | user_choices(config) | derived_record(config))
    resumed = derive(restore_settings(compose_config([choice]), tmp_path), facts_of("70b", H100))
    is_kept = choice == "seed=0"
    assert (resumed.features.mode == "engine", resumed.replies.source == "server") == (is_kept, is_kept)
    assert resumed.train.lr == config.train.lr


def test_a_run_shows_and_stores_its_values_and_keeps_them_when_the_rules_change(command, small_job, caplog):
    caplog.set_level(logging.INFO)
    job = [*small_job, "run.test=false", "train.log_every=1"]
    command("distill", *job, "run.dir=whole")
    stored = tiny.read("whole/settings.json")
    rate = stored["derived"]["train.lr"]
    assert f"train.lr={rate['value']}: {rate['reason']}" in caplog.text
    assert all(stored["config"][key] == each["value"] for key, each in stored["derived"].items())
    assert max(row.get("train/lr", 0) for row in tiny.read("whole/metrics.jsonl")) == rate["value"]

    jobs.interrupt(command, 4, "distill", *job)
    (folder,) = Path("runs").glob("default-*")
    caplog.clear()
    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(Facts, "width", 4096)
        command("distill", *job)
    assert "Resuming after step 3" in caplog.text
    assert rate["reason"] in caplog.text
    assert jobs.result(folder) == jobs.result("whole")

    assert run_folder(compose_config([*job, f"train.lr={rate['value']}"])) == folder
    assert not run_folder(compose_config([*job, "train.momentum=0.9"])).exists()
    with pytest.raises(draftsmith.UserError, match=r"train\.momentum \(0\.8 -> 0\.9\)"):
        draftsmith.distill(*job, "train.momentum=0.9", f"run.dir={folder}")


def test_a_run_that_chose_a_default_is_not_the_derived_run(command, small_job):
    job = [*small_job, "run.test=false", "train.max_steps=1"]
    command("distill", *job, "train.momentum=0.9")
    assert run_folder(compose_config([*job, "train.momentum=0.9"])).exists()
    assert not run_folder(compose_config(job)).exists()


def test_the_printed_lines_are_overrides_that_give_the_same_config():
    config = derived("1.7b", CPU, prompts=1280)
    again = compose_config([line.partition(": ")[0] for line in recipe_lines(config)])
    assert flatten(again) == flatten(config)
