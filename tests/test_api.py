"""The `draftsmith` package, as a new user would try it."""

import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hydra import compose, initialize_config_dir

import draftsmith
from distill import Sampler
from distill.drafters import Shape, load_draft
from eval.decode import decode
from tests import tiny

TEXT = "the draft reads a token"


@pytest.fixture(scope="module")
def speculator(runs):
    return draftsmith.load(runs["eagle3"], device="cpu")


def test_generate_speculates_and_gives_the_targets_own_text(speculator, runs):
    reply = speculator.generate(TEXT, max_new_tokens=24)
    tokenizer = speculator.target.pretrained.tokenizer
    messages = [{"role": "user", "content": TEXT}]
    assert reply.prompt_ids == tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert reply.output_ids == tiny.generate(runs.target, reply.prompt_ids, 24, tiny.STOP)
    assert reply.text == tokenizer.decode(reply.output_ids, skip_special_tokens=True)
    assert reply.accept_length == (len(reply.output_ids) - 1) / len(reply.rounds) > 1
    assert speculator.generate(messages, max_new_tokens=24).output_ids == reply.output_ids


def test_the_selected_shape_travels_with_the_draft_and_settings_replace_it(runs, tmp_path):
    moved = shutil.copytree(runs["eagle3"] / "best", tmp_path / "moved")
    origin = tiny.read(moved / "draftsmith.json")
    assert origin["selected"] == {"depth": 3, "nodes": 0, "min_confidence": 0}
    origin["selected"] = {"depth": 5, "nodes": 8, "min_confidence": 0.1}
    (moved / "draftsmith.json").write_text(json.dumps(origin))
    assert draftsmith.load(moved).shape == Shape(5, 0.1, 8)
    assert draftsmith.load(moved, depth=2, nodes=0).shape == Shape(2, 0.1, 0)
    assert draftsmith.load(moved, eval={"depths": [4]}, **{"eval.min_confidence": 0}).shape == Shape(4, 0, 8)


def test_sampled_replies_differ_and_follow_the_seed(runs):
    models = [draftsmith.load("lookup", runs.target, temperature=1.0, seed=seed) for seed in (1, 1, 2)]
    first, again, other = ([model.generate(TEXT, 12).output_ids for _ in range(2)] for model in models)
    assert first == again != other
    assert first[0] != first[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([],), "must include the user's"),
        (([{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}],), "not end with the assistant's"),
        ((["a", "b"],), "a message is not an object"),
        ((7,), "a string or a list of messages"),
        ((TEXT, 0), "max_new_tokens is 0"),
        ((TEXT, 5000), "Lower max_new_tokens"),
        (("x" * 3000, 1), "longer than 2047 tokens"),
    ],
)
def test_a_wrong_prompt_is_refused_with_the_cause(speculator, arguments, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        speculator.generate(*arguments)


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"temprature": 1}, "no setting temprature.*temperature"),
        ({"train": {"lr": 1}}, "no setting train.lr"),
        ({"temperature": "hot"}, "sampling.temperature has an impossible value"),
        ({"depth": [2, 3]}, "use one value"),
        ({"target": None}, "Pass target="),
    ],
)
def test_a_wrong_setting_is_refused_with_the_cause(model, settings, cause):
    with pytest.raises(draftsmith.UserError, match=cause):
        draftsmith.load("lookup", **{"target": model} | settings)


def test_decode_speculates_when_it_gets_a_draft_and_no_shape(target, model):
    result = decode(target, tiny.prompts(1)[0], 9, Sampler(tiny.GREEDY), load_draft(str(model), target))
    assert result.rounds == [4, 4]


@pytest.mark.parametrize("override", ["train.max_step=3", "+experiment=nope", "data.path=nowhere.jsonl", "-m", "seed"])
def test_the_functions_raise_and_do_not_exit(command, small_job, override):
    with pytest.raises(draftsmith.UserError):
        draftsmith.distill(*small_job, override)


def test_distill_leaves_the_callers_hydra_signals_and_arguments_alone(command, small_job, tmp_path):
    (tmp_path / "own.yaml").write_text("mine: 1")
    before = signal.getsignal(signal.SIGTERM), list(sys.argv), dict(os.environ)
    with initialize_config_dir(str(tmp_path), version_base="1.3"), ThreadPoolExecutor(1) as thread:
        selection = thread.submit(draftsmith.distill, *small_job, "run.test=false", "run.dir=a b").result()
        assert compose("own").mine == 1
    assert selection == tiny.read("a b/selection.json")
    assert (signal.getsignal(signal.SIGTERM), sys.argv, os.environ.get("HYDRA_FULL_ERROR")) == (
        *before[:2],
        before[2].get("HYDRA_FULL_ERROR"),
    )


def test_the_function_and_the_command_share_a_run_folder(command, small_job):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/x.yaml").write_text("# @package _global_\nseed: 4\n")
    job = ["--config-dir", "mine", "+experiment=x", *small_job, "dry_run=true"]
    summary = draftsmith.distill(*job)
    command("distill", *job)
    (written,) = Path("runs").glob("*/data.json")
    assert (written.parent.name[:2], tiny.read(written)) == ("x-", summary)


def test_hydra_full_error_shows_the_traceback_of_a_users_mistake(command, monkeypatch):
    for _ in range(2):  # The first command must not switch it on for the second.
        with pytest.raises(SystemExit, match="No target is set"):
            command("distill")
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")
    with pytest.raises(draftsmith.UserError, match="No target is set"):
        command("distill")


@pytest.mark.slow
def test_a_script_named_train_py_can_use_every_name(tmp_path):
    (tmp_path / "eval.py").write_text("raise SystemExit('shadowed')")
    script = (
        "import sys, draftsmith\nassert 'torch' not in sys.modules\nfrom draftsmith import *\nprint(distill.__name__)"
    )
    (tmp_path / "train.py").write_text(script)
    result = subprocess.run([sys.executable, "train.py"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.stdout, result.returncode) == ("distill\n", 0), result.stderr


def test_load_warns_of_another_chat_template_than_the_drafts(runs, tmp_path, caplog):
    draftsmith.load(runs["eagle3"], temperature=0.5)
    assert "was trained" not in caplog.text
    (tmp_path / "other.jinja").write_text("{{ messages[0].content }}")
    draftsmith.load(runs["eagle3"], template=tmp_path / "other.jinja")
    assert "another chat template" in caplog.text


@pytest.mark.parametrize(
    ("name", "code", "advice"),
    [
        ("broken", "1 / 0", "HYDRA_FULL_ERROR"),
        ("plain", "class Own(draftsmith.Objective):\n    g: int = 1", "@dataclass"),
    ],
)
def test_a_mistake_in_an_own_objective_gets_its_own_advice(command, small_job, tmp_path, name, code, advice):
    (tmp_path / f"{name}_objective.py").write_text(f"import draftsmith\n{code}\n")
    with pytest.raises(draftsmith.UserError, match=advice):
        draftsmith.distill(*small_job, f"objective._target_={name}_objective.Own", "+objective.g=2")
