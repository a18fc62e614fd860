"""What the first release stored still opens.

The release's own code, unpacked from the archive beside this file, writes everything that is compared here.
"""

import filecmp
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from filelock import FileLock

import draftsmith
from conf.runs import as_begun, flatten
from distill.run import write_settings
from draftsmith.configs import compose_config
from tests import jobs, served, tiny
from tests.released import program
from tests.train.test_damage import zero_tail

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def root(tmp_path_factory):
    """What the release wrote, made once for all of pytest's workers."""
    base = tmp_path_factory.getbasetemp()
    root = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "released"
    with FileLock(f"{root}.lock"):
        if not root.exists():
            for name in ("half", "work"):
                (root / name).mkdir(parents=True)
            served.Runs(root).target.rename(root / "target")
            with tarfile.open(HERE / "source-9e67c40.tar.xz") as archive:
                archive.extractall(root / "source", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
            environment = os.environ | {"PYTHONPATH": str(root / "source")}
            subprocess.run([sys.executable, HERE / "program.py", root], cwd=root, env=environment, check=True)
    return root


@pytest.fixture
def released(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = tiny.read(root / "found.json")
    assert found["code"] == str(root / "source" / "distill")
    return found


def test_the_same_settings_give_the_same_folder(released):
    assert released["folders"].items() <= program.folders().items()


def test_a_run_of_a_shipped_experiment_keeps_the_values_that_the_experiment_had(released, root):
    for name, then in released["experiments"].items():
        write_settings(Path(then["folder"]), then["settings"], "", then["config"])
        config = compose_config([f"+experiment={name}"])
        assert str(program.run_folder(config)) == then["folder"]
        begun = flatten(as_begun(config, Path(then["folder"])))
        assert {key for key, value in then["config"].items() if begun[key] != value} == {"server.key_variable"}


def test_released_drafts_export_to_the_same_files(released, root):
    assert released["exports"].items() <= program.exports(root).items()


def test_a_released_run_restores_its_damaged_draft_although_that_has_no_checksum(command, root):
    shutil.copytree(root / "eagle3", "run")
    zero_tail(Path("run/best/model.safetensors"))
    with pytest.raises(SystemExit, match="is damaged"):
        command("export", "draft=run", "format=native")
    command("distill", *program.job(root, "eagle3"), "run.dir=run")
    assert filecmp.cmp("run/best/model.safetensors", root / "eagle3/best/model.safetensors", shallow=False)


@pytest.mark.parametrize("family", program.RUNS)
def test_a_half_trained_run_is_found_and_resumes_to_the_same_weights(command, root, caplog, family):
    shutil.copytree(root / "half/runs", "runs")
    command("distill", *program.job(root, family))
    (report,) = Path("runs").glob("*/report.json")
    assert len(list(Path("runs").glob("default-*"))) == len(program.RUNS)
    assert "Resuming after step 3" in caplog.text
    assert jobs.result(report.parent) == jobs.result(root / family)


@pytest.mark.parametrize("family", program.RUNS)
def test_a_finished_run_stays_finished_and_its_draft_decodes_the_same(command, root, caplog, family):
    shutil.copytree(root / family, "run")
    command("distill", *program.job(root, family), "run.dir=run")
    assert "This run is finished" in caplog.text
    for name in ("prompts.json", "settings.json", "best/draftsmith.json", "best/model.safetensors"):
        assert filecmp.cmp(Path("run", name), root / family / name, shallow=False)
    assert tiny.read("run/report.json") == tiny.read(root / family / "report.json") | {"findings": []}
    command("eval", *program.job(root, family), "draft=run", "run.dir=again")
    then, now = ([row["rounds"] for row in tiny.read(f"{run}/samples.jsonl")] for run in ("run", "again"))
    assert now == then


def test_a_released_draft_generates_in_the_shape_that_its_run_selected(root, tmp_path):
    run = shutil.copytree(root / "eagle3", tmp_path / "run")
    (run / "selection.json").write_text(json.dumps(tiny.read(run / "selection.json") | {"depth": 2}))
    assert max(draftsmith.load(run).generate("the token", 12).rounds) <= 1 + draftsmith.load(run / "best").depth == 3


def test_a_released_draft_works_with_lookup_although_it_has_no_calibration(command, root):
    command("eval", *program.job(root, "eagle3"), f"draft={root}/eagle3", "eval.with_lookup=true", "run.dir=again")
    report = tiny.read("again/report.json")
    assert report["identical_outputs"] == 2
    assert not report["with_lookup"]["calibrated"]


def test_the_releases_caches_are_used(command, root, caplog):
    shutil.copytree(root / "cache", "cache")
    before = sorted(Path("cache").rglob("*"))
    command("prepare", *program.job(root, "eagle3"), "cache.dir=cache")
    assert "12 cached, 0 to write" in caplog.text
    assert sorted(Path("cache").rglob("*")) == before


def test_the_released_commands_start_with_python_m(tmp_path):
    modules = ["train.distill", "train.prepare", "train.export", "eval.run", "eval.plan", "eval.engine"]
    script = (
        "import runpy, sys\n"
        f"for module in {json.dumps(modules)}:\n"
        "    sys.argv = [module, 'seed=-1']\n"
        "    try:\n"
        "        runpy.run_module(module, run_name='__main__', alter_sys=True)\n"
        "    except SystemExit as stop:\n"
        "        print(stop.code)\n"
    )
    result = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.count("Error: seed is -1") == len(modules)


def test_the_released_launch_scripts_are_still_there(root):
    assert not filecmp.dircmp(root / "source" / "launch", HERE.parents[1] / "launch").left_only
