"""features.mode=engine with a real vLLM for a CPU, which VLLM_PYTHON names."""

import psutil
import pytest

from distill.targets import Pretrained
from tests import jobs, served, tiny
from tests.engines.process import QUIET, tool

pytestmark = pytest.mark.engines


def test_a_job_that_starts_it_learns_what_a_local_job_does(runs, tmp_path, monkeypatch):
    engine = f"serve.command={tool('VLLM_PYTHON')}", "serve.args=--dtype float32 --enforce-eager"
    job = *runs.overrides("eagle3"), "train.log_every=10"
    served.draftsmith("distill", *job, f"run.dir={tmp_path / 'local'}")
    # With the last, each server has one process fewer to start.
    for name, value in (QUIET | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(Pretrained, "load", None)
    others = set(psutil.Process().children(recursive=True))
    served.draftsmith("distill", *job, "features.mode=engine", *engine, f"run.dir={tmp_path / 'run'}")

    assert set(psutil.Process().children(recursive=True)) <= others
    assert {path.name for path in (tmp_path / "run/engine").iterdir()} == {"replies-0-0.log", "states-0-0.log"}
    assert jobs.losses(tmp_path / "run") == pytest.approx(jobs.losses(tmp_path / "local"), rel=0.03)
    ours, local = (tiny.read(tmp_path / name / "report.json") for name in ("run", "local"))
    print(ours["accept_length"], local["accept_length"])
    assert ours["accept_length"] == pytest.approx(local["accept_length"], rel=0.03)
    assert "layers_unknown" not in [finding["name"] for finding in ours["findings"]]
