import itertools
import json
import re
from importlib.resources import files
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module

from conf.runs import flatten, settings_of
from conf.validate import to_config
from distill.targets import Pretrained

HEADER = "# @package _global_\n"


def options(group):
    return sorted(path.name.removesuffix(".yaml") for path in (files("conf") / group).iterdir())


def configured(*overrides):
    with initialize_config_module("conf", version_base="1.3"):
        return to_config(compose("config", list(overrides)))


@pytest.fixture
def refused(command, small_job, monkeypatch):
    monkeypatch.setattr(Pretrained, "load", None)

    def run(*arguments):
        with pytest.raises(SystemExit) as stop:
            command("distill", *small_job, *arguments)
        assert not Path("runs").exists()
        assert len(stop.value.code) < 600
        return stop.value.code

    return run


def own_file(name, text):
    path = Path("mine") / f"{name}.yaml"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


@pytest.mark.parametrize("experiment", options("experiment"))
def test_every_experiment_composes_with_every_drafter_and_objective(experiment):
    for drafter, objective in zip(options("drafter"), itertools.cycle(options("objective"))):
        config = configured(f"+experiment={experiment}", f"drafter={drafter}", f"objective={objective}")
        assert config.target.model
        assert config.data.path


@pytest.mark.parametrize("group", ["drafter", "objective"])
def test_a_familys_yaml_and_class_have_the_same_keys_and_defaults(group):
    for name in options(group):
        if "defaults:" not in (files("conf") / group / f"{name}.yaml").read_text():
            assert settings_of(configured(f"{group}={name}")).keys() == {"drafter._target_", "objective._target_"}


def test_the_manual_lists_every_key():
    manual = (Path(__file__).parents[2] / "docs" / "configuration.md").read_text()
    choices = [f"{group}={name}" for group in ("drafter", "objective") for name in options(group)]
    keys = {key for choice in choices for key in flatten(configured(choice)) if not key.endswith("_target_")}
    assert {key for key in keys if key.count(".") < 2} <= set(re.findall(r"`([\w.]+)`", manual))


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("train.max_step=3", r"train\.max_step\. Did you mean max_steps"),
        ("+train.max_step=3", r"train\.max_step\. Did you mean max_steps"),
        ("+drafter.vocab_sise=3", r"drafter\.vocab_sise\. Did you mean vocab_size"),
        ("drafter.vocab_sise=3", r"drafter\.vocab_sise"),
        ("train.max_steps=many", r"train\.max_steps has an impossible value"),
        ("drafter.depth=deep", r"drafter\.depth has an impossible value"),
        ("train.max_steps=0", r"train\.max_steps is 0"),
        ("train.lr=nan", r"train\.lr is nan"),
        ("train.optimizer=sgd", "one of muon, adamw"),
        ("sampling.top_p=1.5", r"sampling\.top_p is 1\.5"),
        ("sampling.temperature=-1", r"sampling\.temperature is -1"),
        ("eval.depths=[0]", r"eval\.depths is \[0\]"),
        ("eval.depths=3", r"eval\.depths"),
        ("eval.max_new_tokens=5000", "context of 2048"),
        ("drafter.taps=[1,2,9]", "from 0 to 3"),
        ("drafter=medusa", "drafter/medusa"),
        ("drafter._target_=no.Such", "cannot be imported"),
        ("+experiment=nope", r"(?s)experiment/nope.*quickstart"),
        ("runtime.device=gpu", r"runtime\.device is gpu"),
        ("runtime.device=cuda:99", r"runtime\.device=cuda:99"),
        ("target.model=./nowhere", "neither a folder nor a hub id"),
        ("target.model=null", "No target is set"),
        ("data.path=nowhere.jsonl", "There is no file"),
        ("max_steps", "Cannot parse"),
    ],
)
def test_a_mistake_stops_the_run_before_any_model_loads(refused, override, cause):
    assert re.search(cause, refused(override))


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("x", "train:\n  epochs: 1\n", "must be the first line"),
        ("x", "---\n" + HEADER + "defaults:\n  - override /drafter: lm\n", "must be the first line"),
        ("x", HEADER, "sets nothing"),
        ("x", HEADER + "train: {}\n", "sets nothing"),
        ("x", HEADER + "train:\n  epoch: 1\n", "Did you mean epochs"),
        ("x", HEADER + "drafter:\n  layers: 1\n", r"no config key drafter\.layers"),
        ("x", HEADER + "drafter: lm\n", "override /drafter"),
        ("x", HEADER + "train: [\n", r"x\.yaml"),
        ("quickstart", HEADER + "seed: 1\n", "would be ignored"),
    ],
)
def test_an_experiment_that_would_do_nothing_is_refused(refused, name, text, cause):
    own_file(f"experiment/{name}", text)
    assert re.search(cause, refused(f"+experiment={name}", "--config-dir", "mine"))


def test_a_user_can_add_an_experiment_and_an_objective(command, small_job, monkeypatch):
    Path("own_objective.py").write_text(
        "from dataclasses import dataclass\n"
        "from distill.objectives.base import Objective\n"
        "@dataclass\n"
        "class Constant(Objective):\n"
        "    value: float = 1.0\n"
        "    def __call__(self, chunk):\n"
        "        return 0 * chunk.log_q.sum() + self.value * chunk.weights.sum()\n"
    )
    monkeypatch.syspath_prepend(".")
    own_file("objective/constant", "_target_: own_objective.Constant\nvalue: 2\n")
    own_file("experiment/x", HEADER + "defaults:\n  - override /objective: constant\nobjective:\n  value: 7\n")
    command("distill", *small_job, "+experiment=x", "--config-dir", "mine")
    (metrics,) = Path("runs").glob("x-*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[0])["train/loss"] == pytest.approx(7)


def test_each_job_of_a_multirun_gets_its_folder(command, small_job):
    command("prepare", "--multirun", *small_job, "dry_run=true", "seed=1,2", "train.log_every=1,2")
    assert len(list(Path("runs").glob("default-*/data.json"))) == 2


def test_ranks_without_a_launcher_and_shards_without_ranks_are_refused(refused, monkeypatch):
    assert "multiple of that" in refused("target.shards=2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Use torchrun" in refused()
