"""`run.extend` goes on from a finished run, in a new folder."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import jobs, tiny
from train.data.feed import Feed


def config(run):
    return tiny.read(f"{run}/settings.json")["config"]


@pytest.mark.parametrize("family", ["eagle3", "dflash_small", "lm"])
def test_its_key_alone_goes_on_with_the_draft_the_settings_and_the_replies(command, small_job, family, caplog):
    command("distill", *small_job, f"drafter={family}", "objective=ce", "train.max_steps=20", "run.dir=first")
    files = {path: path.read_bytes() for path in Path("first").rglob("*") if path.is_file()}
    caplog.clear()
    command("distill", "run.extend=first", "run.dir=second")

    changed = {key for key, value in config("second").items() if config("first")[key] != value}
    assert changed - {"train.lr", "runtime.device"} == {
        "run.dir",
        "run.extend",
        "drafter.init",
        "drafter.vocabulary_gain",
    }
    assert "12 cached, 0 to write" in caplog.text
    assert jobs.losses("second")[0] < 0.97 * jobs.losses("first")[0]
    assert tiny.read("second/report.json")["prompts"] == 3
    assert files == {path: path.read_bytes() for path in files}


def test_a_new_budget_replaces_the_old_one_and_new_data_its_limit(command, small_job, caplog):
    command("distill", *small_job, "run.dir=first")
    more = tiny.write_prompts(Path("more.jsonl"), 41)
    command(
        "distill", "run.extend=first/best", f"data.path={more}", "train.epochs=1", "replies.per_prompt=1", "run.dir=b"
    )

    used = tiny.read("b/data.json")["used"]["training"]
    assert (used > 12, config("b")["train.max_steps"]) == (True, None)
    assert f"12 cached, {used - 12} to write" in caplog.text


def test_parts_draw_the_documents_that_one_run_would(command, small_job, monkeypatch):
    drawn = []
    load = Feed.load
    monkeypatch.setattr(
        Feed, "load", lambda feed, at: drawn.append(feed.step(at).samples[0].document.whole()) or load(feed, at)
    )
    job = ["distill", *small_job, "train.batch_size=1", "run.test=false"]
    command(*job, "train.max_steps=9", "run.dir=whole")
    whole = drawn[-9:]
    parts = []
    for name, earlier in (("a", "null"), ("b", "a"), ("c", "b")):
        command(*job, "train.max_steps=3", f"run.extend={earlier}", f"run.dir={name}")
        parts += drawn[-3:]
    assert parts == whole


def test_the_vocabulary_follows_the_replies_and_keeps_the_rows_that_stay(command, small_job):
    job = ["distill", *small_job, "drafter.vocab_size=24", "drafter.train_head=true", "run.test=false"]
    command(*job, "run.dir=first")
    other = tiny.write_prompts(Path("other.jsonl"), 40, seed=5)
    command(*job, f"data.path={other}", "run.extend=first", "train.lr=1e-9", "run.dir=second")

    rows = []
    for run in ("first", "second"):
        saved = load_file(f"{run}/best/model.safetensors")
        rows.append(dict(zip((saved["d2t"] + torch.arange(24)).tolist(), saved["lm_head.weight"], strict=True)))
    assert rows[0].keys() != rows[1].keys()
    assert all(torch.allclose(rows[0][token], rows[1][token], atol=1e-6) for token in rows[0].keys() & rows[1].keys())


def test_an_interrupted_extension_resumes(command, small_job):
    command("distill", *small_job, "run.dir=first")
    command("distill", "run.extend=first", "run.dir=whole")
    jobs.interrupt(command, 4, "distill", "run.extend=first")
    command("distill", "run.extend=first")
    (resumed,) = Path("runs").glob("default-*")
    assert jobs.result(resumed) == jobs.result("whole")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("run.extend=nowhere", "no training run"),
        ("run.extend=stopped", "not finished"),
        ("run.dir=first", "Choose another run.dir"),
        ("drafter=lm", "another family"),
        ("drafter.init=first", "Unset drafter.init"),
    ],
)
def test_a_mistake_is_named(command, small_job, override, message):
    command("distill", *small_job, "run.test=false", "run.dir=first")
    if "stopped" in override:
        jobs.interrupt(command, 1, "distill", *small_job, "run.dir=stopped")
    with pytest.raises(SystemExit, match=message):
        command("distill", "run.extend=first", override)
