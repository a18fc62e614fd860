import functools
import gc
import os
import shutil
import sys

import pytest
import torch
from hypothesis import settings

from distill.runtime.cpu import compiled
from draftsmith import cli
from tests import clock, live, served, shortcuts, tiny

if "PYTEST_XDIST_WORKER" in os.environ:  # The workers share the cores.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
os.environ.update(WANDB_MODE="disabled", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
gc.set_threshold(20_000)
settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    for group in ("cluster", "engines"):
        if item.get_closest_marker(group) and group not in item.config.getoption("markexpr"):
            pytest.skip(f"runs with `make test-{group}`")
    if item.get_closest_marker("compiler") and not os.environ.get("CI") and compiled.library() is None:
        pytest.skip("needs a C++ compiler with OpenMP")


@pytest.fixture(autouse=True)
def hurry(request):
    shortcuts.freeze_heap()
    with pytest.MonkeyPatch.context() as patches:
        if not request.node.get_closest_marker("in_full"):
            shortcuts.take(patches.setattr)
        yield


@pytest.fixture(autouse=True)
def prices(request):
    with pytest.MonkeyPatch.context() as patches:
        is_real = any(map(request.node.get_closest_marker, ("gpu", "engines")))
        yield None if is_real else clock.install(patches.setattr)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def target(model):
    return tiny.load_target(model)


@pytest.fixture(params=tiny.RECIPES)
def recipe(request):
    return tiny.RECIPES[request.param]


@pytest.fixture
def command(tmp_path, monkeypatch):
    """Runs `draftsmith <arguments>` in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["draftsmith", *map(str, arguments)])
        cli.main()

    return run


@pytest.fixture
def small_job(model, tmp_path):
    """Overrides for a whole run that takes a second."""
    data = tiny.write_prompts(tmp_path / "prompts.jsonl", 40)
    sizes = "data.limit=12 train.max_steps=6 eval.limit=3 eval.max_new_tokens=12 eval.depths=[2,3] select.limit=2"
    return [
        f"target.model={model}",
        f"data.path={data}",
        "runtime.device=cpu",
        "runtime.training_precision=fp32",
        "select.evaluations=2",
        *sizes.split(),
    ]


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("DATA", "CACHE", "CONFIG"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / "home"))
    yield
    import wandb

    wandb.teardown()


@pytest.fixture
def job_on_ids(small_job, tmp_path):
    return [*small_job, f"data.path={tiny.write_ids(tmp_path / 'ids.jsonl', 40)}"]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    return served.Runs(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="session")
def first_day(runs, tmp_path_factory):
    """Copies into a folder one day of logs, with the live folder of their first cycle."""

    @functools.cache
    def original():
        logs = live.Logs(runs, tmp_path_factory.mktemp("first day"))
        logs.add(60)
        logs.refresh("serve.engine=llama.cpp")
        return logs.folder

    return lambda folder: live.Logs(runs, shutil.copytree(original(), folder, symlinks=True, dirs_exist_ok=True))
