"""The real client, offline, with its run files read back."""

import json
import struct
from pathlib import Path
from signal import SIGTERM
from types import SimpleNamespace

import pytest
import yaml
from wandb.proto.wandb_internal_pb2 import Record

from eval.report.view import Report
from launch.dashboard import workspace
from tests import jobs
from tests.simulated import SimulatedEngine, launch_keys
from tests.tiny import read
from train import wandb_run

pytestmark = pytest.mark.slow
_BLOCK = 32768


def records(path):
    """W&B's run file is a LevelDB log: a header, then blocks of records that may span blocks."""
    data = path.read_bytes()
    at = 7
    pending = b""
    while at + 7 <= len(data):
        if _BLOCK - at % _BLOCK < 7:
            at += _BLOCK - at % _BLOCK
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pending += data[at + 7 : at + 7 + size]
        at += 7 + size
        if kind in (1, 4):
            yield Record.FromString(pending)
            pending = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def logged(folder, kind):
    paths = sorted(Path(folder).glob("wandb/offline-run-*/*.wandb"))
    return [getattr(record, kind) for path in paths for record in records(path) if record.HasField(kind)]


@pytest.fixture
def job(small_job, offline_wandb):
    return ["distill", *small_job, "train.log_every=1", "select.evaluations=2", "eval.lookup=false"]


def test_a_resumed_job_continues_one_run_that_fills_every_panel(command, job, model):
    job = [*job, "drafter.depth=7", "run.dir=run", "eval.lookup=true", f"eval.sibling={model}", "eval.incumbent=lookup"]
    jobs.interrupt(command, 4, *job)
    command(*job)

    runs = logged("run", "run")
    history = [values(row.item) for row in logged("run", "history")]
    assert {run.run_id for run in runs} == {read("run/wandb.json")["id"]}
    assert values(runs[0].config.update)["train.max_steps"] == 6
    assert {metric.step_metric for metric in logged("run", "metric") if metric.glob_name} == {
        "step",
        "replies/seconds",
    }
    assert [row["replies/written"] for row in history if "replies/written" in row] == [1, 12]
    by_step = {row["step"]: row["train/loss"] for row in history if "train/loss" in row}
    assert by_step == {row["step"]: row["train/loss"] for row in read("run/metrics.jsonl")[:-1]}
    summary = {key: value for part in logged("run", "summary") for key, value in values(part.update).items()}
    assert summary["speedup"] == read("run/report.json")["speedup"]["value"]
    (table,) = Path("run").glob("wandb/offline-run-*/files/media/table/select/*.json")
    assert [row[1] for row in read(table)["data"]] == [2, 3, 2, 3]

    named = {yaml.safe_load((Path(__file__).parents[2] / "launch/wandb_sweep.yaml").read_text())["metric"]["name"]}
    for panel in (panel for section in workspace("e", "p").sections for panel in section.panels):
        parts = [getattr(panel, field, None) for field in ("x", "y", "metrics", "table_name")]
        own = {getattr(x, "name", x) for part in parts if part for x in (part if isinstance(part, list) else [part])}
        assert own, panel
        named |= own
    assert named <= {key.split(".")[0] for row in history for key in row}


def test_findings_are_in_the_summary_before_training(command, job):
    job = [*job, "data.max_prompt_tokens=9", "run.dir=run"]
    jobs.interrupt(command, 0, *job)
    early = {key: value for part in logged("run", "summary") for key, value in values(part.update).items()}
    assert early["blocked_by"] == ["too_long"]
    assert early["findings"][0].startswith("Blocks shipping: ")


def test_an_engines_tuning_fills_the_selection_table(command, job, monkeypatch):
    SimulatedEngine(monkeypatch)
    command(*job, *launch_keys("vllm"), "eval.depths=[2]", "run.dir=run")
    (table,) = Path("run").glob("wandb/offline-run-*/files/media/table/select/*.json")
    timed = read("run/report.json")["tuning"][0]["timed"]
    assert [row[-1] for row in read(table)["data"]] == [row["speedup"] for row in timed] != []


def test_a_report_with_no_speedup_still_gives_its_verdict(command, job, monkeypatch):
    conclude = wandb_run.WandbRun.conclude
    monkeypatch.setattr(
        wandb_run.WandbRun, "conclude", lambda self, report: conclude(self, Report(report, speedup=None))
    )
    command(*job, "run.dir=run")
    assert "verdict" in {key for part in logged("run", "summary") for key in values(part.update)}


@pytest.mark.parametrize("asked", [False, True])
def test_prompt_text_leaves_only_when_asked(command, job, asked):
    secret = ["data.template_args.system='the secret plan'", "wandb.artifacts=[report,draft]"]
    command(*job, *secret, f"wandb.prompt_text={asked}", "run.dir=run")
    artifacts = {artifact.type: artifact.manifest.contents for artifact in logged("run", "artifact")}
    assert "model.safetensors" in [entry.path for entry in artifacts["model"]]
    assert ("training_prompts.npy" in [entry.path for entry in artifacts["model"]]) == asked
    sent = [Path(entry.local_path) for entries in artifacts.values() for entry in entries]
    sent += [
        path for path in Path("run/wandb").glob("offline-run-*/**/*") if path.is_file() and "logs" not in path.parts
    ]
    content = b"".join(path.read_bytes() for path in sent)
    prompt = read("run/report.json")["examples"][0]["prompt"]
    assert [text.encode() in content for text in (prompt, "secret plan")] == [asked, asked]


def test_a_signalled_job_is_marked_as_preempted(command, job):
    ended = jobs.run(1, *job, "run.dir=run", fault=jobs.Fault("train.step.Trainer.step", 2, SIGTERM))
    assert (ended.codes, len(logged("run", "preempting"))) == ([128 + SIGTERM], 1)


def test_the_jobs_of_a_multirun_are_runs_of_one_group(command, job):
    command(*job, "seed=0,1", "--multirun")
    first, second = (logged(folder, "run")[0] for folder in Path("runs").glob("default-*"))
    assert first.run_id != second.run_id
    assert first.run_group == second.run_group != ""
    assert {first.display_name, second.display_name} == {"seed=0", "seed=1"}


def test_the_sweeps_command_is_accepted(command, small_job):
    sweep = yaml.safe_load((Path(__file__).parents[2] / "launch/wandb_sweep.yaml").read_text())
    drawn = [f"{key}={rule.get('min') or rule['values'][0]}" for key, rule in sweep["parameters"].items()]
    command(*sweep["command"][2:-1], *drawn, *small_job, "dry_run=true", "run.dir=run")
    assert read("run/data.json")["kept"] == 40


@pytest.mark.parametrize("action", ["start", "log"])
def test_an_outage_does_not_stop_the_run(command, job, monkeypatch, caplog, action):
    unreachable = SimpleNamespace(define_metric=lambda *_, **__: None)
    monkeypatch.setattr("wandb.init", lambda **_: 1 / 0 if action == "start" else unreachable)
    command(*job, "run.dir=run")
    assert caplog.text.count(f"W&B could not {action}") == (1 if action == "start" else 3)
    assert "test/speedup" in read("run/metrics.jsonl")[-1]


@pytest.fixture
def home(monkeypatch, tmp_path):
    """A user with no login and no settings. Returns the file that W&B's own commands write settings to."""
    for name in ("API_KEY", "IDENTITY_TOKEN_FILE", "MODE", "BASE_URL", "DIR"):
        monkeypatch.delenv(f"WANDB_{name}", raising=False)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setenv("WANDB_CONFIG_DIR", str(tmp_path))
    return tmp_path / "settings"


def log_in(host):
    Path("netrc").write_text(f"machine {host} login user password {'a' * 40}\n")


@pytest.mark.parametrize("host", ["api.forge.coreweave.com", "api.wandb.ai", "localhost:8080"])
def test_it_goes_online_only_with_a_login_for_its_host(home, host):
    home.write_text(f"[default]\nbase_url = http://{host}\n" if host.startswith("local") else "")
    log_in("localhost:1")
    assert wandb_run.wandb_mode("auto") == wandb_run.wandb_mode("online") == "offline"
    log_in(host)
    assert wandb_run.wandb_mode("auto") == "online"


@pytest.mark.parametrize("mode", ["offline", "disabled"])
def test_wandbs_own_switch_holds_unless_the_run_asks_otherwise(home, mode):
    log_in("api.wandb.ai")
    for path in (home, home.with_name("wandb") / "settings"):
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"[default]\nmode = {mode}\n")
        assert (wandb_run.wandb_mode("auto"), wandb_run.wandb_mode("online")) == (mode, "online")
        path.unlink()
