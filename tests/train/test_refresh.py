"""One unattended cycle: drift, the gate, the promotion, and what a fault leaves."""

import errno
import shutil
from pathlib import Path
from signal import SIGKILL

import pytest
from filelock import FileLock
from safetensors.torch import load_file, save_file

from distill import UserError
from distill.data.files.listing import list_files
from tests import jobs, tiny
from tests.live import Logs
from train.step import Trainer

DRIFTED = {"model": "other"}


@pytest.fixture
def logs(first_day, tmp_path, monkeypatch):
    """Logs of one day, whose first cycle is done."""
    monkeypatch.chdir(tmp_path)
    return first_day(tmp_path)


def test_a_week_keeps_on_quiet_days_and_follows_a_drift(logs, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", None)
        assert logs.refresh()["new_rows"] == 0
        logs.add(9)
        assert logs.refresh()["accept_length"] is None
        logs.add(9)
        quiet = logs.refresh()
    assert (quiet["new_rows"], quiet["drifted"], logs.in_service) == (18, False, 1)
    logs.add(50, **DRIFTED)
    drifted = logs.refresh("refresh.growth=9")

    assert logs.actions == ["promoted", "kept", "kept", "kept", "promoted"]
    assert (drifted["drifted"], drifted["new_rows"], logs.in_service) == (True, 50, 5)
    assert drifted["accept_length"] < min(quiet["accept_length"], drifted["new_accept_length"]) / 1.1
    run = logs.live / "cycles/0005"
    assert {row["terms"]["adapter"] for row in tiny.read(run / "samples.jsonl")} == {"other"}
    assert tiny.read(run / "report.json")["findings"] == []
    assert tiny.read(run / "data.json")["used"]["training"] == 2 * 39  # Half are old.
    assert (logs.live / "history.html").read_text().count("<td>kept</td>") == 3
    assert logs.refresh()["new_rows"] == 0


def test_much_new_traffic_trains_and_a_worse_draft_is_rejected_once(logs):
    logs.add(50)
    cycle = logs.refresh("train.lr=1")
    assert (cycle["drifted"], logs.in_service) == (False, 1)
    assert "Keep the incumbent" in cycle["reason"]
    logs.refresh()
    assert logs.actions == ["promoted", "rejected", "kept"]


def test_a_changed_target_is_drift_with_no_new_row(logs, runs):
    target = shutil.copytree(runs.target, Path("tuned"))
    weights = load_file(target / "model.safetensors")
    save_file({k: -v if "5.mlp.down" in k else v for k, v in weights.items()}, target / "model.safetensors")
    cycle = logs.refresh("target.model=tuned")
    assert (cycle["drifted"], cycle["new_rows"], cycle["new_accept_length"] > 1) == (True, 0, True)
    assert logs.refresh("target.model=tuned")["action"] == "kept"


def test_a_first_draft_that_does_not_earn_ship_is_not_served(runs, tmp_path):
    logs = Logs(runs, tmp_path, adapters=False)
    logs.add(20)
    assert logs.refresh("dry_run=true") == {"new_rows": 20}
    assert not logs.live.exists()
    for _ in range(2):
        logs.refresh("eval.min_speedup=50", "train.max_steps=2")
    assert (logs.actions, (logs.live / "current").exists()) == (["rejected", "kept"], False)
    logs.refresh("train.max_steps=2")
    assert logs.in_service == 3


def test_a_model_that_the_draft_cannot_serve_gets_a_new_one_even_after_a_rejection(logs):
    other = f"target.model={tiny.save_model(Path('narrow'), num_hidden_layers=6)}", "train.max_steps=2"
    logs.overrides = [each for each in logs.overrides if "adapters" not in each]
    rows = tiny.write_prompts(Path("rows.jsonl"), 30)
    logs.refresh(*other, f"data.path={rows}", "eval.min_speedup=50")
    logs.refresh(*other, f"data.path={tiny.write_prompts(rows, 60)}")
    assert logs.actions == ["promoted", "rejected", "promoted"]


@pytest.mark.parametrize(
    ("function", "call", "after"),
    [
        ("train.live.folder:LiveFolder.keep_first_seen", 1, True),
        ("train.step:Trainer.step", 30, False),
        ("train.live.folder:LiveFolder.switch", 1, False),
        ("train.live.folder:LiveFolder.switch", 1, True),
        ("train.live.folder:LiveFolder.append", 1, True),
    ],
)
def test_a_kill_leaves_a_working_draft_and_the_next_cycle_finishes_the_work(logs, function, call, after):
    logs.add(50, **DRIFTED)
    ended = jobs.run(1, "refresh", *logs.overrides, fault=jobs.Fault(function, call, SIGKILL, after=after))
    assert (ended.codes, logs.in_service in (1, 2)) == ([-SIGKILL], True)
    logs.add(3)
    logs.refresh()
    assert (logs.actions[:2], logs.in_service) == (["promoted", "promoted"], 2)
    assert [line["cycle"] for line in tiny.read(logs.live / "history.jsonl")] in ([1, 2], [1, 2, 3])


def test_two_ranks_take_one_cycle(logs):
    logs.add(50, **DRIFTED)
    assert jobs.run(2, "refresh", *logs.overrides).codes == [0, 0]
    assert (logs.actions, logs.in_service) == (["promoted", "promoted"], 2)


def test_a_second_cycle_at_once_fails_and_changes_nothing(logs, command):
    logs.add(50, **DRIFTED)
    with FileLock(logs.live / ".refresh.lock"), pytest.raises(SystemExit, match="Another cycle"):
        command("refresh", *logs.overrides)
    assert logs.actions == ["promoted"]


def test_a_full_disk_or_a_broken_draft_fails_the_cycle_and_the_next_one_works(logs, monkeypatch):
    logs.add(50, **DRIFTED)

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(UserError, match="no room"):
        patch.setattr("distill.drafters.checkpoint.save_weights", full)
        logs.refresh()
    with pytest.raises(UserError, match="not finite"):
        logs.refresh("train.lr=1e30")
    assert (logs.actions, logs.in_service, (logs.live / "cycles/0002").exists()) == (["promoted"], 1, False)
    assert logs.refresh()["action"] == "promoted"


def test_old_drafts_and_the_cache_are_pruned_to_their_limits(runs, tmp_path):
    logs = Logs(runs, tmp_path, adapters=False)
    for rows, steps in ((20, 1), (60, 8), (200, 90)):
        logs.add(rows)
        logs.refresh("refresh.keep=1", "refresh.cache_gb=0.0001", f"train.max_steps={steps}", "eval.limit=20")
    shards = list(logs.live.glob("cycles/cache/*/*/*.safetensors"))

    assert sorted(path.name for path in logs.live.glob("cycles/0*")) == ["0002", "0003"]
    assert not list(logs.live.glob("cycles/0*/states"))
    assert {path.parts[-3] for path in shards} == {"replies-v1"}
    assert logs.in_service == 3


def test_the_folder_is_no_data_and_a_users_own_is_refused(logs):
    assert [path.name for path in list_files(logs.live, "train").files] == []
    Path("mine/current").mkdir(parents=True)
    Path("mine/current/notes").touch()
    with pytest.raises(UserError, match="has its own current"):
        logs.refresh("live=mine")
