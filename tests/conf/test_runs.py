"""A stored run keeps its folder and its settings when a later release changes a default or adds a key."""

import json
from dataclasses import dataclass, field
from pathlib import Path

import pytest

import draftsmith
from conf.runs import as_begun, run_folder
from distill.objectives.acceptance import Lk
from draftsmith.configs import compose_config
from tests import jobs, tiny


@pytest.fixture
def job(command, small_job):
    return [*small_job, "train.log_every=1", "select.evaluations=2", "eval.depths=[2]", "eval.lookup=false"]


@pytest.fixture
def earlier(command, job):
    """A half-trained run from a release in which train.clip was 0.01 by default, and an unbroken one."""
    command("distill", *job, "train.clip=0.01", "run.dir=whole")
    usual = run_folder(compose_config(job))
    jobs.interrupt(command, 4, "distill", *job, "train.clip=0.01", f"run.dir={usual}")
    record = tiny.read(usual / "settings.json")
    del record["settings"]["train.clip"]
    (usual / "settings.json").write_text(json.dumps(record))
    return usual


def test_a_run_goes_on_with_the_default_that_it_began_with(command, job, earlier, caplog):
    before = (earlier / "settings.json").read_text()
    command("distill", *job)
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
    jobs.interrupt(command, 0, "distill", *job)
    (folder,) = Path("runs").glob("default-*")
    monkeypatch.setattr("distill.objectives.acceptance.Lk", Extended)

    config = compose_config(job)
    assert run_folder(config) == folder
    resumed = as_begun(config, folder).objective
    assert (resumed if choice == "lk" else resumed.terms["lk"]) == Extended(sharper=False)
    for asking in ("sharper=true", "harmless=2"):
        assert run_folder(compose_config([*job, f"+{key}.{asking}"])) != folder


def test_another_confidence_cut_selects_and_tests_again_without_training(command, job, monkeypatch):
    command("distill", *job)
    monkeypatch.delattr("train.stages.train")
    command("distill", *job, "eval.min_confidence=0.5")
    (folder,) = Path("runs").glob("default-*")
    assert [tiny.read(folder / name)["min_confidence"] for name in ("selection.json", "report.json")] == [0.5, 0.5]
