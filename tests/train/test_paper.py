"""The plan on paper: from a config.json and prompts alone. All its times are modelled."""

import json
import shlex
import shutil
from functools import partial
from pathlib import Path

import pytest

import draftsmith
from bench.standin.shapes import save_config
from conf.compose import compose_config
from distill import UserError
from tests import architectures, tiny
from train.paper.gpus import GPUS
from train.paper.job import plan_on_paper

ON_PAPER = "dry_run=true", "plan.device=h100"
FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans on paper for a large target's config, with few layers unless `layers` is None."""
    monkeypatch.chdir(tmp_path)
    tiny.write_prompts(Path("prompts.jsonl"), 100)

    def run(*overrides, target="8b", layers=4, **changes):
        folder = save_config(target, Path(target), **changes, **({"num_hidden_layers": layers} if layers else {}))
        return draftsmith.plan(f"target.model=./{folder}", "data.path=prompts.jsonl", *ON_PAPER, *overrides)

    return run


def hours(plan):
    return sum(stage["hours"] for stage in plan["stages"].values())


def replanned(plan):
    """Run the command that a plan gives as the one that fits."""
    words = shlex.split(plan["fix"]["plan_command"])
    assert words[:2] == ["draftsmith", "plan"]
    return draftsmith.plan(*words[2:])


def test_a_config_and_prompts_give_the_recipe_and_every_stage(plan, capsys):
    found = plan("run.dir=plan", "plan.devices=2")
    shown = capsys.readouterr().out
    assert [path.name for path in Path("8b").iterdir()] == ["config.json"]
    assert found == tiny.read("plan/plan.json")
    assert {"train.lr", "train.batch_size"} <= found["recipe"].keys() == found["reasons"].keys()
    assert list(found["stages"]) == ["replies", "training", "selection", "test"]
    assert all(stage["hours"] > 0 and stage["memory_gb"] > 4 for stage in found["stages"].values())
    assert found["fits"]
    assert found["command"].startswith("torchrun --nproc-per-node=2 ")
    assert "dry_run" not in found["command"]
    assert all(words in shown for words in ("Modelled, not measured", "train.lr", "no tokenizer", found["command"]))


def test_the_plan_has_the_real_runs_split(command, small_job):
    job = [each for each in small_job if not each.startswith(("data.limit", "train.max_steps"))]
    used = draftsmith.distill(*job, "dry_run=true")["used"]
    found = draftsmith.plan(*job, *ON_PAPER, "train.epochs=2", "train.batch_size=1", "replies.per_prompt=3")
    assert (found["run"]["prompts"], found["run"]["steps"]) == (used["training"], 2 * 3 * used["training"])
    assert "train.batch_size" not in found["recipe"]
    assert not any("tokenizer" in note for note in found["notes"])


@pytest.mark.parametrize(
    ("overrides", "cause"),
    [
        (["plan.device=h1000"], ", ".join(GPUS)),
        (["plan.device=null", "plan.devices=2"], "needs plan.device"),
        (["dry_run=false"], "Add dry_run=true"),
        (["eval.path=missing.jsonl"], "missing.jsonl"),
        (["plan.devices=12"], "whole nodes"),
        (["features.mode=engine", "drafter.init_layer=0"], "drafter.init_layer"),
    ],
)
def test_a_mistake_is_named(plan, overrides, cause):
    with pytest.raises(UserError, match=cause):
        plan(*overrides)


def test_two_prompts_stand_for_a_run_of_any_size(plan):
    tiny.write_prompts(Path("prompts.jsonl"), 2)
    found = plan("plan.prompts=1000", "train.batch_size=10", "train.epochs=1")
    assert found["run"]["steps"] == 100 * found["recipe"]["replies.per_prompt"]


def test_a_job_that_does_not_fit_is_written_with_a_command_that_does(plan):
    found = plan("features.mode=engine", "run.dir=plan", "replies.max_new_tokens=64")
    assert not tiny.read("plan/plan.json")["fits"]  # No GPU is left beside the server's.
    assert found["fix"]["overrides"] == ["features.mode=online"]
    assert "features.mode=engine" not in found["fix"]["command"]
    assert replanned(found)["fits"]


@pytest.mark.parametrize("start", ["command", pytest.param("function", marks=pytest.mark.slow)])
def test_the_printed_commands_run_for_an_experiment_of_the_users_own(command, small_job, start):
    Path("my conf/experiment").mkdir(parents=True)
    own = "# @package _global_\nseed: 7\ndry_run: true\nplan: {device: h100}\nrun: {dir: out, test: false}"
    Path("my conf/experiment/own.yaml").write_text(own)
    job = "--config-dir", "my conf", "+experiment=own", *small_job
    (partial(command, "plan") if start == "command" else draftsmith.plan)(*job)
    found = tiny.read("out/plan.json")
    Path("out/plan.json").unlink()
    command(*shlex.split(found["plan_command"])[1:])
    assert tiny.read("out/plan.json")["stages"] == found["stages"]
    command(*shlex.split(found["command"])[1:])
    assert tiny.read("out/settings.json")["config"]["seed"] == 7
    assert Path("out/best/config.json").exists()


@pytest.mark.slow
def test_a_step_that_is_too_large_is_made_smaller_on_the_same_gpu(plan, capsys):
    found = plan(
        "plan.device=L4",
        "drafter.vocab_size=null",
        "train.chunk=16384",
        "train.micro_batch_anchors=8192",
        "run.dir=plan",
    )
    assert not tiny.read("plan/plan.json")["fits"]
    assert found["stages"]["training"]["memory_gb"] > GPUS["l4"].usable_bytes / 1e9
    assert found["fix"]["command"] in capsys.readouterr().out
    assert (found["fix"]["device"], found["fix"]["devices"]) == ("l4", 1)
    assert replanned(found)["fits"]


@pytest.mark.slow
def test_more_prompts_take_longer_and_more_gpus_less(plan):
    few, many = (plan(f"plan.prompts={count}") for count in (100000, 200000))
    shared = plan("plan.prompts=200000", "plan.devices=8")
    assert many["stages"]["replies"]["hours"] == pytest.approx(2 * few["stages"]["replies"]["hours"], rel=0.02)
    assert 4 < hours(many) / hours(shared) <= 8
    assert hours(plan("plan.prompts=100000", "plan.device=a100")) > 1.3 * hours(few)


@pytest.mark.slow
def test_cached_features_spare_training_the_targets_passes(plan):
    cached, online = (plan(f"features.mode={mode}", "plan.prompts=5000", layers=16) for mode in ("cache", "online"))
    assert (cached["features"], online["features"]) == ("cache", "online")
    assert cached["stages"]["training"]["hours"] < 0.9 * online["stages"]["training"]["hours"]
    assert cached["stages"]["replies"]["hours"] > online["stages"]["replies"]["hours"]
    tokens = 5000 * cached["recipe"]["replies.per_prompt"] * (cached["prompt_tokens"] + cached["reply_tokens"])
    assert cached["run"]["disk_bytes"]["features"] == tokens * 4 * 4096 * 2


@pytest.mark.slow
def test_shards_divide_the_layers_and_an_engines_own_flag_its_gpus(plan):
    whole = plan("replies.batch_size=1", "plan.devices=4")
    sharded = plan_on_paper(compose_config([*shlex.split(whole["plan_command"])[2:], "target.shards=4"]))
    saved = whole["stages"]["replies"]["memory_gb"] - sharded["stages"]["replies"]["memory_gb"]
    assert saved == pytest.approx(0.75 * 4 * 2 * 193e6 / 1e9, rel=0.05)
    assert hours(sharded) > 4 * hours(whole)
    roles = plan("features.mode=engine", "plan.devices=8", "serve.args=-tp 2")["roles"]
    assert (roles["server_devices"], roles["writers"], roles["readers"], roles["ranks"]) == (2, 4, 3, 2)


@pytest.mark.slow
def test_a_budget_sizes_the_stages(plan):
    found = plan("run.minutes=120", "plan.prompts=10000000")
    assert hours(found) == pytest.approx(2, rel=0.02)
    assert 1000 < found["run"]["prompts"] < 10000000


@pytest.mark.slow
def test_a_70b_needs_a_node_on_which_500k_replies_take_under_three_days(plan):
    found = plan("plan.prompts=500000", "serve.engine=vllm", "serve.launch=true", target="70b", layers=None)
    assert not found["fits"]
    assert found["stages"]["replies"]["memory_gb"] > 141
    node = replanned(found)
    assert (node["fits"], node["devices"], node["recipe"]["features.mode"]) == (True, 8, "engine")
    assert node["command"].startswith("torchrun --nproc-per-node=4 ")
    assert node["stages"].keys() == {"replies", "training", "selection", "test", "engine"}
    # The features alone take the target's arithmetic at the speed of the four GPUs' data sheet.
    tokens = 3 * 500000 * (node["prompt_tokens"] + node["reply_tokens"])
    assert tokens * 2 * 68e9 / (4 * 989e12) / 3600 < hours(node) < 72


@pytest.mark.slow
def test_quantised_weights_take_less_only_where_they_stay_quantised(plan):
    def memory(*overrides, **changes):
        return plan("plan.devices=2", *overrides, layers=20, **changes)["stages"]["replies"]["memory_gb"]

    layers = 20 * 193e6 / 1e9  # Weights.
    served = "features.mode=engine"
    assert memory(served) - memory(served, quantization_config=FP8) == pytest.approx(layers, rel=0.01)
    spared = FP8 | {"modules_to_not_convert": ["model.layers.*.mlp"]}
    assert memory(served) - memory(served, quantization_config=spared) == pytest.approx(20 * 42e6 / 1e9, rel=0.01)
    one = "replies.batch_size=1"
    assert memory(one, quantization_config=FP8) == memory(one)
    kept = memory(one, "runtime.hub_kernels=true", quantization_config=FP8)
    assert memory(one) - kept == pytest.approx(layers, rel=0.01)


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        "drafter=dflash",
        "drafter=dflash2 train.checkpoint_activations=true",
        "drafter=dspark sampling.temperature=1 objective=dspark distributed.fsdp=true plan.devices=4",
        "drafter=dspine",
        "drafter=lm drafter.layers=2",
        "drafter.init_layer=1 runtime.precision=fp32 runtime.attention=flex train.compile=true",
        "features.mode=server server.url=http://127.0.0.1:9/v1",
        "data=self",
    ],
)
def test_every_family_and_setting_plans_without_weights(plan, overrides):
    found = plan(*overrides.split())
    assert found["fits"]
    assert found["stages"]["training"]["memory_gb"] > found["run"]["disk_bytes"]["run"] / 4e9 > 0.5


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*architectures.CURRENT, *architectures.OTHERS])
def test_every_architecture_plans_from_its_config(command, job_on_ids, kind):
    weights = sum(
        path.stat().st_size for path in architectures.save(Path("whole"), kind, head=False).glob("*.safetensors")
    )
    Path("bare").mkdir()
    shutil.copy("whole/config.json", "bare")
    family = "mtp" if kind in architectures.WITH_HEADS else "eagle3"
    job = *job_on_ids, *ON_PAPER, "target.model=./bare", f"drafter={family}", "replies.batch_size=1"
    found = draftsmith.plan(*job)
    assert found["fits"]
    assert weights / 2 < 1e9 * found["stages"]["replies"]["memory_gb"] < 1e9 * found["stages"]["training"]["memory_gb"]


@pytest.mark.slow
def test_a_warm_start_and_logged_replies_plan_with_their_own_sizes(command, small_job):
    draftsmith.distill(*small_job, "run.dir=first", "run.test=false")
    rows = [{"prompt_ids": [5, 6, n], "reply_ids": [7] * 9} for n in range(8, 48)]
    Path("log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    logged = "data.path=log.jsonl", "replies.source=logged"
    cold = draftsmith.plan(*small_job, *ON_PAPER, *logged)
    warm = draftsmith.plan(*small_job, *ON_PAPER, *logged, "drafter.init=first/best")
    assert warm["reply_tokens"] == 9
    assert warm["recipe"]["train.lr"] < cold["recipe"]["train.lr"]
