"""Hydra's submitit launcher and Optuna sweeper, and the score that sweeps maximise. tests/cluster has SLURM's part."""

import os
import re
import runpy
import signal
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path

import psutil
import pytest
import yaml

import draftsmith
from conf.compose import compose_config
from conf.sweeps import Outcome
from distill.run.signals import deferred_signals, unwinding_first
from eval.report.verdict import EXIT_CODES
from eval.sweep import sweep_table
from tests import jobs
from tests.simulated import SimulatedEngine, launch_keys
from tests.states_server import StatesServer
from tests.submitted import ForkedJob
from tests.tiny import read

ROOT = Path(__file__).parents[2]
OPTUNA = ["--multirun", "hydra/sweeper=optuna", "hydra.sweeper.sampler.seed=0"]
GRID = ["--multirun", "hydra/sweeper=optuna", "hydra/sweeper/sampler=grid"]
LOCAL = ["--multirun", "hydra/launcher=submitit_local"]
RESULT = Path("runs/multirun/optimization_results.yaml")


@pytest.fixture
def job(small_job):
    """Return a short job without the keys that are swept here, since Optuna prefers a fixed value to a later sweep."""
    kept = [each for each in small_job if not each.startswith(("eval.depths", "select.limit"))]
    return [*kept, "train.max_steps=2", "select.evaluations=1", "eval.lookup=false"]


def best():
    return yaml.safe_load(RESULT.read_text())


def selections():
    return [read(path) for path in Path("runs").glob("default-*/selection.json")]


def test_optuna_maximises_the_speedup_that_selected_each_draft(command, job, capsys):
    command("distill", *GRID, *job, "select.limit=2", "eval.depths=[2],[1,3]")
    scores = [each["score"]["value"] for each in selections()]
    assert scores == [max(row["steady"] for row in each["table"]) for each in selections()]
    assert len(scores) == 2
    assert best()["best_value"] == max(scores) > min(scores)
    assert not {read(path)["speedup"]["value"] for path in Path("runs").glob("*/report.json")} & set(scores)
    table = capsys.readouterr().out.partition("highest score first")[2]
    assert re.findall(r" (\d\.\d{3}) ", table) == [f"{score:.3f}" for score in sorted(scores, reverse=True)]
    assert "not comparable" not in table


def test_a_failed_trial_has_no_score_and_the_search_goes_on(command, job, capsys):
    search = ["hydra.sweeper.n_trials=2", "hydra.sweeper.n_jobs=1", "select.limit=2,0"]  # This seed tries 0 first.
    with pytest.raises(SystemExit) as stop:
        command("distill", *OPTUNA, *job, "run.test=false", *search)
    assert stop.value.code == 1
    assert best()["best_value"] == max(each["score"]["value"] for each in selections())
    table = capsys.readouterr().out
    assert table.rindex("not tested") < table.index("failed: ")


def test_scores_on_other_prompts_are_marked(command, job, capsys):
    command("distill", "--multirun", *job, "eval.depths=[2]", "run.test=false", "select.limit=1,2")
    assert "not comparable" in capsys.readouterr().out


@pytest.mark.parametrize("sweeper", [OPTUNA, GRID])
def test_a_search_whose_trials_all_fail_ends_without_a_traceback(command, job, capsys, sweeper):
    with pytest.raises(SystemExit) as stop:
        command("distill", *sweeper, *job, "hydra.sweeper.n_trials=2", "train.lr=-2.0,-1.0")
    assert (stop.value.code, capsys.readouterr().out.count("failed: train.lr")) == (1, 2)


def test_a_finished_run_that_timed_nothing_gets_its_score_without_a_second_test(command, job):
    job = [*job, "eval.depths=[2]", "run.dir=run"]
    report = draftsmith.distill(*job)
    assert "score" not in read("run/selection.json")
    for _ in range(2):
        command("distill", *GRID, *job, "seed=choice(0)")
        logged = [row["select/score"] for row in read("run/metrics.jsonl") if "select/score" in row]
        assert logged == [best()["best_value"]] == [read("run/selection.json")["score"]["value"]]
    assert read("run/report.json") == report


@pytest.mark.slow
def test_under_serve_launch_the_score_is_the_engines_speedup_at_the_highest_concurrency(command, runs, monkeypatch):
    SimulatedEngine(monkeypatch)
    job = [f"target.model={runs.target}", f"data.path={runs.data}", "runtime.device=cpu", "drafter.taps=[1,3,5]"]
    job += ["data.limit=8", "train.max_steps=2", "select.evaluations=1", "eval.max_new_tokens=16", "eval.depths=[2]"]
    command("distill", *GRID, *job, *launch_keys("vllm"), "serve.concurrency=[2,1]", "run.test=false", "seed=choice(0)")
    speedups = {level["concurrency"]: level["speedup"] for level in selections()[0]["tuning"]}
    assert best()["best_value"] == speedups[2] != speedups[1]


@pytest.mark.slow
def test_a_replays_score_is_the_accept_length_of_its_best_checkpoint(command, job, model, tmp_path, capsys):
    with StatesServer(model, tmp_path / "states", (0, 2, 3, 4)) as server:
        remote = ["features.mode=server", f"server.url={server.url}", "select.evaluations=2", "run.test=false"]
        command("distill", *GRID, *job, *remote, "eval.depths=[3]", "run.dir=run", "seed=choice(0)")
        server.shutdown()
    lengths = [row["select/accept_length"] for row in read("run/metrics.jsonl") if "select/accept_length" in row]
    assert best()["best_value"] == max(lengths)
    assert "A replay times nothing" in capsys.readouterr().out


@pytest.mark.slow
def test_a_stored_study_goes_on(command, job):
    study = ["hydra.sweeper.storage=sqlite:///study.db", "hydra.sweeper.study_name=a", "hydra.sweeper.n_trials=1"]
    for rates in ("interval(0.001,0.002)", "interval(0.003,0.004)"):
        command("distill", *OPTUNA, *study, *job, "run.test=false", f"train.lr={rates}")
    values = [trial.value for trial in import_module("optuna").load_study("a", "sqlite:///study.db").trials]
    assert sorted(values) == sorted(each["score"]["value"] for each in selections())


def test_the_wandb_sweep_maximises_the_same_score(command, job, monkeypatch):
    sweep = yaml.safe_load((ROOT / "launch/wandb_sweep.yaml").read_text())
    compose_config([*(word for word in sweep["command"] if "=" in word), *(f"{key}=1" for key in sweep["parameters"])])
    monkeypatch.setenv("WANDB_SWEEP_ID", "abc")
    selection = draftsmith.distill(*job, "eval.depths=[2]", "run.test=false", "run.dir=run")
    assert selection == read("run/selection.json")
    assert sweep["metric"]["goal"] == "maximize"
    assert read("run/metrics.jsonl")[-1][sweep["metric"]["name"]] == selection["score"]["value"]


def test_the_table_ranks_by_the_score_and_not_by_the_test():
    def outcome(label, score, speedup):
        figures = {"verdict": "ship", "speedup": {"value": speedup, "low": None, "high": None}}
        return Outcome(label=label, score={"value": score}, figures=figures)

    table = sweep_table([Outcome(1, error="No.", label="c"), outcome("b", 1.2, 3.0), outcome("a", 1.5, 2.0)])
    assert [row[0] for row in table.rows] == ["a", "b", "c"]


@pytest.mark.parametrize(
    ("arguments", "fix"),
    [
        (["eval", *OPTUNA, "draft=lookup"], "only `draftsmith distill`"),
        (["distill", *OPTUNA, "dry_run=true"], "without dry_run"),
        (["distill", "hydra/launcher=submitit_slurm"], "Add --multirun"),
        (["distill", "--multirun", "hydra/launcher=submitit_slurm"], "srun is not on the PATH"),
    ],
)
def test_what_a_plugin_cannot_do_is_refused_before_any_job(command, job, monkeypatch, arguments, fix):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(SystemExit, match=fix):
        command(*arguments, *job)
    assert not list(Path().glob("runs/default-*"))


def test_a_users_files_extend_the_plugins_defaults_and_do_not_change_the_run(command, job, capsys):
    Path("mine/hydra/sweeper").mkdir(parents=True)
    Path("mine/hydra/sweeper/wide.yaml").write_text("defaults: [optuna]\nn_trials: 99\n")
    chosen = ["hydra/sweeper=wide", "--config-dir", "mine"]
    command("distill", *chosen, "--cfg", "hydra", "-p", "hydra.sweeper")
    shown = yaml.safe_load(capsys.readouterr().out)
    assert (shown["direction"], shown["n_trials"]) == ("maximize", 99)
    plain, swept = compose_config(job), compose_config([*job, *chosen])
    assert (swept.given, swept.presets) == (plain.given, plain.presets)


@pytest.fixture
def launchers_calls():
    """Stand for a launcher that requeues its job on SIGUSR2."""
    calls = []
    before = signal.signal(signal.SIGUSR2, lambda *_: calls.append("requeued"))
    yield calls
    signal.signal(signal.SIGUSR2, before)


def test_a_launcher_hears_of_its_signal_after_the_job_has_saved(launchers_calls):
    with pytest.raises(SystemExit), unwinding_first(60), deferred_signals():
        signal.raise_signal(signal.SIGUSR2)
        launchers_calls.append("saved")
    assert launchers_calls == ["saved", "requeued"]


def test_a_launcher_does_not_wait_for_a_job_that_cannot_stop_in_time(launchers_calls):
    with pytest.raises(SystemExit), unwinding_first(0), deferred_signals():
        signal.raise_signal(signal.SIGUSR2)
        until(lambda: launchers_calls)
        launchers_calls.append("saved")
    assert launchers_calls[:2] == ["requeued", "saved"]


def until(condition):
    deadline = time.monotonic() + 200
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return result


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_every_other_command_is_submitted_as_a_module(command, job, monkeypatch, capsys):
    """The job of a module that runs as `__main__` is pickled by value."""
    monkeypatch.setattr("submitit.local.local.start_controller", ForkedJob)
    command("distill", *job, "run.dir=run", "run.test=false")

    def submit(module, *keys):
        monkeypatch.setattr(sys, "argv", [module, *LOCAL, *keys])
        runpy.run_module(module, run_name="__main__", alter_sys=True)

    submit("train.prepare", *job, "run.dir=prepared")
    submit("eval.plan", *job, "run.dir=planned", "plan.max_batch=1")
    submit("train.export", "draft=run", "format=native", "run.dir=exported")
    submit("eval.run", *job, "draft=run", "run.dir=measured")
    for path in ("prepared/data.json", "planned/plan.json", "exported/native/config.json", "measured/report.json"):
        assert read(path)
    with pytest.raises(SystemExit):
        submit("eval.engine", *job)
    assert re.search(r"Error: .*url", capsys.readouterr().err)


def test_submitted_jobs_answer_with_their_scores_errors_and_exit_codes(command, job, capsys, monkeypatch):
    monkeypatch.setattr("submitit.local.local.start_controller", ForkedJob)
    keys = ["eval.min_speedup=99", "serve.args=--api-key S3CRET", "drafter.taps=[0,1,2],[0,1,9]"]
    with pytest.raises(SystemExit) as stop:
        command("distill", *LOCAL, *job, *keys)
    (folder,) = (path.parent for path in Path("runs").glob("*/report.json"))
    assert stop.value.code == EXIT_CODES[read(folder / "report.json")["verdict"]] > 1
    assert {"drafter.taps", "train.max_steps"} <= set(read(folder / "settings.json")["given"])
    out, errors = capsys.readouterr()
    score = read(folder / "selection.json")["score"]["value"]
    assert re.search(rf"taps=\[0,1,2\] +{score:.3f}.*taps=\[0,1,9\] .* failed", out, re.DOTALL)
    assert "from 0 to 3" in errors
    assert [path for path in Path().rglob("*") if path.is_file() and b"S3CRET" in path.read_bytes()] == []


@pytest.mark.slow
@pytest.mark.parametrize("start", [["-m", "train.distill"], ["-P", "-m", "draftsmith", "distill"]])
def test_a_submitted_job_saves_when_it_is_warned_and_resumes(command, job, start):
    job = [*job, "train.max_steps=150", "train.log_every=1", "run.test=false"]
    if "draftsmith" in start:
        Path("train.py").write_text("raise SystemExit('This is the wrong train.py.')")
    environment = os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    words = [sys.executable, *start, *LOCAL, *job, "run.dir=run"]
    with subprocess.Popen(words, env=environment, stdout=subprocess.PIPE, text=True) as sweep:
        until(lambda: Path("run/metrics.jsonl").exists() or sweep.poll() is not None)
        (controller,) = psutil.Process(sweep.pid).children()
        (task,) = controller.children()
        task.send_signal(signal.SIGUSR2)
        assert "highest score first" in sweep.communicate()[0]
    assert sweep.returncode == 0
    (log,) = (path.read_text() for path in Path("runs/multirun/.submitit").glob("*/*_log.err"))
    (saved,) = re.findall(r"saved after step (\d+)", log)
    assert f"Resuming after step {saved}." in log
    command("distill", *job, "run.dir=whole")
    assert jobs.losses("run") == pytest.approx(jobs.losses("whole"), rel=1e-3)
