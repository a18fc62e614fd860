"""A stored run keeps its folder and its settings when a later release changes a default or adds a key."""

import json
import shutil
from dataclasses import dataclass, field
from importlib.machinery import SourceFileLoader
from pathlib import Path

import pytest

import conf
import draftsmith
from conf.compose import compose_config
from conf.keys import flatten
from conf.overrides import user_choices
from conf.runs import restore_settings, run_folder, run_settings
from distill.data import EVERY_SPLIT, Source
from distill.objectives.acceptance import Lk
from distill.run import RunFolder
from eval.prompts import read_data
from tests import jobs, tiny


@pytest.fixture
def job(command, small_job):
    return [*small_job, "train.log_every=1", "select.evaluations=2", "eval.depths=[2]", "eval.lookup=false"]


def store_settings(overrides, folder=None):
    """Leave a run's settings.json, which is all that finding and comparing runs reads."""
    config = compose_config(overrides)
    run = RunFolder(folder or run_folder(config))
    run.path.mkdir(parents=True)
    begun = {"settings": run_settings(config), "weights": "", "config": flatten(config)}
    run.write("settings.json", begun | user_choices(config))
    return run.path


@pytest.fixture
def earlier(command, job):
    """A half-trained run from a release in which train.clip was 0.01 by default, and an unbroken one."""
    command("distill", *job, "train.clip=0.01", "run.test=false", "run.dir=whole")
    usual = run_folder(compose_config(job))
    jobs.interrupt(command, 4, "distill", *job, "train.clip=0.01", f"run.dir={usual}")
    record = tiny.read(usual / "settings.json")
    del record["settings"]["train.clip"]
    (usual / "settings.json").write_text(json.dumps(record))
    return usual


def test_a_run_goes_on_with_the_default_that_it_began_with(command, job, earlier, caplog):
    before = (earlier / "settings.json").read_text()
    command("distill", *job, "run.test=false")
    assert "Resuming after step 3" in caplog.text
    assert jobs.result(earlier) == jobs.result("whole")
    assert (earlier / "settings.json").read_text() == before

    assert run_folder(compose_config([*job, "train.clip=0.01"])) == earlier
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/default.yaml").write_text("# @package _global_\ntrain:\n  clip: 1\n")
    for asking in (["train.clip=1"], ["--config-dir", "mine", "+experiment=default"]):  # For today's default.
        assert not run_folder(compose_config([*job, *asking])).exists()
        with pytest.raises(draftsmith.UserError, match=r"train\.clip \(0\.01 -> 1\.0\)"):
            draftsmith.distill(*job, *asking, f"run.dir={earlier}")


@dataclass
class Extended(Lk):
    """The same objective in a later release, in another module and with two more keys."""

    stable_name = "distill.objectives.acceptance.Lk"

    harmless: int = 1
    sharper: bool = field(default=True, metadata={"absent": False})


@pytest.mark.parametrize(("choice", "key"), [("lk", "objective"), ("mix", "objective.terms.lk")])
def test_a_moved_class_with_new_keys_finds_its_run_and_trains_as_before(command, job, monkeypatch, choice, key):
    job = [*job, f"objective={choice}"]
    folder = store_settings(job)
    monkeypatch.setattr("distill.objectives.acceptance.Lk", Extended)

    config = compose_config(job)
    assert run_folder(config) == folder
    resumed = restore_settings(config, folder).objective
    assert (resumed if choice == "lk" else resumed.terms["lk"]) == Extended(sharper=False)
    for asking in ("sharper=true", "harmless=2"):
        assert run_folder(compose_config([*job, f"+{key}.{asking}"])) != folder


def test_another_confidence_cut_selects_and_tests_again_without_training(command, job, monkeypatch):
    command("distill", *job)
    monkeypatch.delattr("train.stages.training.train")
    command("distill", *job, "eval.min_confidence=0.5")
    (folder,) = Path("runs").glob("default-*")
    assert [tiny.read(folder / name)["min_confidence"] for name in ("selection.json", "report.json")] == [0.5, 0.5]


@pytest.fixture
def release(tmp_path, monkeypatch):
    """A copy of the shipped presets, which a test may retune."""
    root = tmp_path / "release"
    shutil.copytree(Path(conf.__file__).parent, root / "conf", ignore=shutil.ignore_patterns("*.pyc"))
    monkeypatch.setattr(conf.__spec__, "loader", SourceFileLoader("conf", str(root / "conf/__init__.py")))
    return root / "conf"


def as_stored_without_choices(folder):
    """Make settings.json as it was before it held the user's keys and presets."""
    record = tiny.read(folder / "settings.json")
    (folder / "settings.json").write_text(
        json.dumps({k: v for k, v in record.items() if k not in ("given", "presets")})
    )


def test_a_run_keeps_its_values_however_its_experiment_is_retuned(command, job, release, caplog):
    job = ["+experiment=quickstart", *(each for each in job if not each.startswith(("eval.limit", "eval.lookup")))]
    command("distill", *job, "run.test=false", "run.dir=whole")
    jobs.interrupt(command, 4, "distill", *job)
    (folder,) = Path("runs").glob("quickstart-*")
    path = release / "experiment/quickstart.yaml"
    mix = "\n  - override /objective: mix"
    text = path.read_text().replace("python_tasks", f"python_tasks\n  - override /drafter: dflash_small{mix}")
    text = text.replace("epochs: 3.5", "clip: 0.3").replace("  limit: 12", "  limit: 2\n  lookup: false")
    path.write_text(text.replace("data:\n  limit: 700", "data:\n  template_args: {new: true}"))
    assert compose_config(job).train.clip == 0.3

    report = draftsmith.distill(*job)
    assert "Resuming after step 3" in caplog.text
    assert jobs.result(folder) == jobs.result("whole")
    assert (report["prompts"], bool(report["lookup"])) == (8, True)
    for choice in ("train.clip=0.3", "drafter=dflash_small", "seed=1"):
        assert not run_folder(compose_config([*job, choice])).exists()
    assert not run_folder(compose_config([each for each in job if not each.startswith("data.limit")])).exists()

    begun = restore_settings(compose_config(job), folder)
    as_stored_without_choices(folder)  # The stored command line then tells as much.
    assert run_folder(compose_config(job)) == folder
    assert restore_settings(compose_config(job), folder) == begun
    assert not run_folder(compose_config([*job, "drafter=dflash_small"])).exists()


@pytest.mark.parametrize("place", ["beside ours", "elsewhere"])
def test_an_edit_to_the_users_own_files_starts_a_new_run(command, job, release, place):
    root = release if place == "beside ours" else Path("mine").absolute()
    (root / "experiment").mkdir(parents=True, exist_ok=True)
    (root / "experiment/own.yaml").write_text("# @package _global_\ndefaults: [base]\nseed: 1")
    base = root / "experiment/base.yaml"
    base.write_text("# @package _global_\ntrain: {clip: 0.5}")
    job = [*job, "+experiment=own", *(["--config-dir", "mine"] if place == "elsewhere" else [])]
    store_settings(job)
    assert run_folder(compose_config(job)).exists()
    for text in (
        "train: {clip: 0.6}",
        "train: {log_every: 2}",
        "defaults:\n- override /objective: ce\ntrain: {clip: 0.5}",
    ):
        base.write_text(f"# @package _global_\n{text}")
        assert not run_folder(compose_config(job)).exists()


def test_the_list_of_shipped_presets_is_whole():
    root = Path(conf.__file__).parent
    found = (str(path.relative_to(root).with_suffix("")) for path in root.glob("*/*.yaml"))
    assert sorted((root / "shipped.txt").read_text().split()) == sorted(found)


def test_a_run_that_split_by_opening_resumes_on_those_prompts(command, job, monkeypatch, caplog):
    rows = tiny.read("prompts.jsonl")
    tiny.write_rows("log.jsonl", rows + [{"prompt": f"{row['prompt']} ?"} for row in rows])
    job = [*job, "data.path=log.jsonl", "run.dir=run"]
    with monkeypatch.context() as earlier:
        earlier.setattr("train.stages.start.read_data", lambda inputs, *_, **__: read_data(inputs, by_opening=True))
        jobs.interrupt(command, 4, "distill", *job)
    for name in ("prompts.json", "corpus.safetensors"):
        Path("run", name).unlink()
    with pytest.raises(draftsmith.UserError, match="the prompts' content"):
        draftsmith.distill(*job)
    as_stored_without_choices(Path("run"))
    draftsmith.distill(*job, "run.test=false")
    assert "Resuming after step 3" in caplog.text


def test_a_run_that_read_a_test_file_for_training_stays_finished(command, job, monkeypatch, caplog):
    Path("data").mkdir()
    for seed, name in enumerate(("prompts", "test")):
        tiny.write_prompts(Path(f"data/{name}.jsonl"), 20, seed)
    job = [*job, "data.path=data", "eval.incumbent=lookup", "run.dir=run"]
    with monkeypatch.context() as earlier:
        earlier.setattr("conf.sources.Source", lambda **keys: Source(**keys | {"split": EVERY_SPLIT}))
        earlier.setattr("train.stages.start.earlier_drafts", lambda inputs: [])
        report = draftsmith.distill(*job)
    as_stored_without_choices(Path("run"))
    assert draftsmith.distill(*job) == report
    assert "other_splits" in str(draftsmith.distill(*job, "run.dir=new", "dry_run=true")["findings"])


def test_an_engine_named_later_gets_enough_test_prompts(command, job):
    job = [each for each in job if not each.startswith("eval.limit")]
    store_settings(job, Path("run"))
    config = compose_config([*job, "serve.launch=true", "serve.engine=vllm", "serve.concurrency=[32]"])
    assert restore_settings(config, Path("run")).eval.limit == 256
