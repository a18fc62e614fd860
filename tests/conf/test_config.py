"""The shipped presets, a user's own files, and what a mistake in the config is told."""

import json
import re
import subprocess
import sys
from dataclasses import fields
from importlib.resources import files
from pathlib import Path
from pkgutil import resolve_name

import pytest
import yaml

from conf.compose import compose_config
from conf.entry import run_command
from conf.keys import flatten
from conf.runs import run_settings
from distill.runtime.device import KERNELS, PRECISIONS
from distill.targets import Pretrained

HEADER = "# @package _global_\n"
CONF = Path(str(files("conf")))


def options(group):
    return sorted(path.stem for path in (CONF / group).iterdir())


def content(group, name):
    """Return a preset's defaults list, and the keys that it sets itself."""
    text = (CONF / group / f"{name}.yaml").read_text()
    values = yaml.safe_load(text)
    defaults = values.pop("defaults", [])
    return defaults, flatten(values, "" if text.startswith(HEADER) else group)


def configs_of(monkeypatch, *arguments):
    """Return the config of each job that a command line starts."""
    configs = []
    monkeypatch.setattr(sys, "argv", ["draftsmith", *arguments])
    run_command(configs.append)
    return configs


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


@pytest.mark.parametrize("group", ["experiment", "drafter", "objective", "target", "data"])
def test_every_preset_gives_the_values_that_it_states(group):
    for name in options(group):
        config = compose_config([f"+experiment={name}" if group == "experiment" else f"{group}={name}"])
        stated = {key: value for key, value in content(group, name)[1].items() if not key.endswith("_target_")}
        assert stated.items() <= flatten(config).items(), name
        assert not config.given


def test_an_experiment_sets_no_key_of_a_drafter_or_an_objective():
    for name in options("experiment"):
        keys = {key for key in content("experiment", name)[1] if key.startswith(("drafter.", "objective."))}
        assert not keys, name


def test_a_drafter_preset_names_only_a_shape():
    for name in options("drafter"):
        assert all(key.startswith("drafter.") for key in content("drafter", name)[1]), name


def test_a_drafter_preset_extends_at_most_its_familys_base():
    for name in options("drafter"):
        (parent,) = content("drafter", name)[0]
        base = name if parent.startswith("/dataclass/") else parent.partition("@")[0]
        assert content("drafter", base)[1].keys() == {"drafter._target_"}, name


@pytest.mark.parametrize("group", ["drafter", "objective"])
def test_a_class_gives_its_preset_every_key_and_default(command, capsys, group):
    bases = [name for name in options(group) if content(group, name)[1].keys() == {f"{group}._target_"}]
    assert len(bases) >= 6
    for name in bases:
        command("distill", f"{group}={name}", "--cfg", "job")
        shown = yaml.safe_load(capsys.readouterr().out)[group]
        kind = resolve_name(shown.pop("_target_"))
        assert shown == {field.name: field.default for field in fields(kind)}, name


def test_a_key_of_a_class_is_set_without_a_plus():
    config = compose_config(["drafter=dspark", "drafter.layers=2", "objective=mix", "objective.terms.lk.eta=1"])
    assert (config.drafter.layers, config.objective.terms["lk"].eta) == (2, 1)
    assert "drafter.depth" not in run_settings(config)


def test_a_large_experiment_changes_its_shared_base_and_yields_to_the_user():
    config = compose_config(["+experiment=qwen3p5_9b_mtp", "select.evaluations=7"])
    assert (config.select.limit, config.eval.depths, config.select.evaluations) == (128, [2, 3, 5], 7)


def test_the_schema_allows_the_precisions_and_kernels_that_the_runtime_has(refused):
    for key, names in (("precision", PRECISIONS), ("kernels", KERNELS)):
        assert f"one of auto, {', '.join(names)}." in refused(f"runtime.{key}=other")


@pytest.mark.slow
def test_the_schema_imports_neither_the_engines_nor_transformers():
    code = "import sys, conf.schema; sys.exit(bool({'distill.engines', 'transformers'} & sys.modules.keys()))"
    subprocess.run([sys.executable, "-c", code], cwd=CONF.parent, check=True)


def test_an_engines_name_takes_any_case_and_punctuation():
    assert compose_config(["serve.engine=Llama-CPP"]).serve.engine == "llama.cpp"


def test_a_command_gets_one_config_with_and_without_hydras_own_parser(command, monkeypatch):
    overrides = ["+experiment=quickstart", "run.dir=a b", "data.fields.prompt=text", "eval.depths=[2,3]"]
    (direct,) = configs_of(monkeypatch, *overrides)
    (parsed,) = configs_of(monkeypatch, "--run", *overrides)
    assert vars(direct) == vars(parsed)


@pytest.mark.in_full
def test_a_users_file_can_ask_for_a_sweep(command, monkeypatch):
    own_file("experiment/x", HEADER + "hydra:\n  mode: MULTIRUN\n  sweeper:\n    params:\n      seed: 1,2\n")
    configs = configs_of(monkeypatch, "+experiment=x", "--config-dir", "mine")
    assert [config.label for config in configs] == ["seed=1", "seed=2"]


def test_a_users_preset_can_extend_ours_with_a_class_of_more_keys(command, monkeypatch):
    Path("own_recipe.py").write_text(
        "from dataclasses import dataclass\n"
        "from distill.drafters.lm import LmRecipe\n"
        "@dataclass\n"
        "class Wider(LmRecipe):\n"
        "    width: int = 1\n"
    )
    monkeypatch.syspath_prepend(".")
    own_file("drafter/wider", "defaults: [lm]\n_target_: own_recipe.Wider\nwidth: 2\n")
    drafter = compose_config(["--config-dir", "mine", "drafter=wider", "drafter.layers=3"]).drafter
    assert (type(drafter).__name__, drafter.width, drafter.layers) == ("Wider", 2, 3)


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
        ("seed=1,2", "add --multirun"),
        ("serve.engine=tgi", "use one of .*vllm"),
        ("serve.launch=true", r"needs serve\.engine: .*vllm"),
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
    command("distill", *small_job, "train.max_steps=1", "run.test=false", "+experiment=x", "--config-dir", "mine")
    (metrics,) = Path("runs").glob("x-*/metrics.jsonl")
    assert json.loads(metrics.read_text().splitlines()[0])["train/loss"] == pytest.approx(7)


def test_each_job_of_a_multirun_gets_its_folder(command, small_job):
    command("prepare", "--multirun", *small_job, "dry_run=true", "seed=1,2", "train.log_every=1,2")
    assert len(list(Path("runs").glob("default-*/data.json"))) == 2


def test_ranks_without_a_launcher_and_shards_without_ranks_are_refused(refused, monkeypatch):
    assert "multiple of that" in refused("target.shards=2")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Use torchrun" in refused()
