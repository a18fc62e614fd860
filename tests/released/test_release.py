"""What each release stored still opens, resumes, decodes and exports.

A release's own code, unpacked from its archive beside this file, writes everything that is compared here. To add one:
git archive COMMIT conf distill draftsmith eval train | xz -9e > source-COMMIT.tar.xz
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
from safetensors.torch import load_file

import draftsmith
from conf.compose import compose_config
from conf.keys import flatten
from conf.runs import restore_settings, run_folder
from distill.run import RunFolder
from tests import jobs, served, tiny
from tests.released.commands import FAMILIES, FIRST, export_all, job

pytestmark = pytest.mark.slow
HERE = Path(__file__).parent
each_release = pytest.mark.parametrize("root", FAMILIES, indirect=True)
first_release = pytest.mark.parametrize("root", [FIRST], indirect=True)
each_run = pytest.mark.parametrize(
    ("root", "family"), [(release, family) for release in FAMILIES for family in FAMILIES[release]], indirect=["root"]
)


@pytest.fixture(scope="session")
def shared(tmp_path_factory):
    """A folder for all of pytest's workers, with the targets and their prompts."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "released"
    with FileLock(f"{folder}.lock"):
        if not folder.exists():
            served.Runs(folder / "llama")
            served.Runs(folder / "hybrid", "qwen3_5_text")
    return folder


@pytest.fixture
def root(request, shared):
    """The folder of what a release wrote, made once."""
    root = shared / request.param
    with FileLock(f"{root}.lock"):
        if not root.exists():
            with tarfile.open(HERE / f"source-{root.name}.tar.xz") as archive:
                archive.extractall(root / "source", **({"filter": "data"} if hasattr(tarfile, "data_filter") else {}))
            environment = os.environ | {"PYTHONPATH": str(root / "source")}
            subprocess.run([sys.executable, HERE / "store_runs.py", root], cwd=root, env=environment, check=True)
    assert tiny.read(root / "found.json")["code"] == str(root / "source" / "distill")
    return root


@pytest.fixture
def found(root, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tiny.read(root / "found.json")


@each_release
def test_the_same_settings_give_the_same_folder(found):
    shapes = {f"drafter=eagle3_{name}" for name in ("general", "late", "narrow", "quick", "slim")}
    then = {choice: folder for choice, folder in found["folders"].items() if choice not in shapes}  # They lost keys.
    assert {choice: str(run_folder(compose_config([choice, "seed=3"]))) for choice in then} == then


@each_release
def test_a_run_of_a_shipped_preset_keeps_the_values_that_the_preset_had(found, root):
    for choice, then in found["experiments"].items():
        run = RunFolder(Path(then["folder"]))
        record = {"settings": then["settings"], "weights": "", "config": then["config"]}
        if root.name != FIRST:
            record |= {"overrides": [choice]}
        run.write("settings.json", record)
        config = compose_config([choice])
        assert run_folder(config) == run.path
        begun = flatten(restore_settings(config, run.path))
        changed = {key for key, value in then["config"].items() if begun[key] != value}
        assert changed == {"server.key_variable"}


@each_release
def test_released_drafts_export_to_the_same_files(found, root):
    exports = export_all(root)
    assert {name: exports.get(name) for name in found["exports"]} == found["exports"]


@each_run
def test_a_half_trained_run_is_found_and_resumes_to_the_same_weights(command, root, caplog, family):
    shutil.copytree(root / "half/runs", "runs")
    command("distill", *job(root, family))
    (report,) = Path("runs").glob("*/report.json")
    assert len(list(Path("runs").glob("default-*"))) == len(FAMILIES[root.name])
    assert "Resuming after step 3" in caplog.text
    # The present step adds up in another order, so the two differ by rounding.
    assert jobs.losses(report.parent) == pytest.approx(jobs.losses(root / family), rel=1e-4)
    now, then = (load_file(run / "checkpoints/step-6/model.safetensors") for run in (report.parent, root / family))
    assert now.keys() == then.keys()
    for name, expected in then.items():
        assert (now[name].float() - expected.float()).norm() <= 1e-4 * expected.float().norm(), name


@each_run
def test_a_finished_run_stays_finished_and_its_draft_decodes_the_same(command, root, caplog, family):
    shutil.copytree(root / family, "run")
    command("distill", *job(root, family), "run.dir=run")
    assert "This run is finished" in caplog.text
    for name in ("prompts.json", "settings.json", "best/draftsmith.json", "best/model.safetensors"):
        assert filecmp.cmp(Path("run", name), root / family / name, shallow=False)
    assert tiny.read("run/report.json") == {"findings": []} | tiny.read(root / family / "report.json")
    command("eval", *job(root, family), "draft=run", "run.dir=again")
    then, now = ([row["rounds"] for row in tiny.read(f"{run}/samples.jsonl")] for run in ("run", "again"))
    assert now == then


@each_release
def test_a_draft_is_measured_on_its_runs_own_prompts(command, root):
    command("eval", f"draft={root}/eagle3", "runtime.device=cpu", "run.dir=again")
    samples = [tiny.read(run / "samples.jsonl") for run in (root / "eagle3", Path("again"))]
    then, now = ([(row["prompt_ids"], row["output_ids"]) for row in rows] for rows in samples)
    assert now == then


@each_release
def test_a_run_restores_its_draft_that_is_cut_short(command, root):
    weights = shutil.copytree(root / "eagle3", Path("run")) / "best/model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-40])
    with pytest.raises(SystemExit, match="is damaged"):
        command("export", "draft=run", "format=native")
    command("distill", *job(root, "eagle3"), "run.dir=run")
    assert filecmp.cmp(weights, root / "eagle3/best/model.safetensors", shallow=False)


@each_release
def test_the_releases_caches_are_used(command, root, caplog):
    shutil.copytree(root / "cache", "cache")
    before = sorted(Path("cache").rglob("*"))
    command("prepare", *job(root, "eagle3"), "cache.dir=cache")
    assert "12 cached, 0 to write" in caplog.text
    assert sorted(Path("cache").rglob("*")) == before


@first_release
def test_a_draft_generates_in_the_shape_that_only_its_run_has_stored(root, tmp_path):
    run = shutil.copytree(root / "eagle3", tmp_path / "run")
    (run / "selection.json").write_text(json.dumps(tiny.read(run / "selection.json") | {"depth": 2}))
    assert draftsmith.load(run / "best").depth == 2
    assert max(draftsmith.load(run).generate("the token", 12).rounds) <= 3


@first_release
def test_a_draft_with_no_calibration_gets_one_from_its_runs_prompts(command, root):
    command("eval", *job(root, "eagle3"), f"draft={root}/eagle3", "eval.with_lookup=true", "run.dir=again")
    assert tiny.read("again/report.json")["with_lookup"]["calibrated"]


def test_the_commands_start_with_python_m(tmp_path):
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
