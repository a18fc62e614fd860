"""What a run stores is checked before it is trusted."""

import json
import os
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests import jobs, tiny
from train.data.store import Store

WEIGHTS = Path("run/best/model.safetensors")


def zero_tail(path, share=0.5):
    data = path.read_bytes()
    count = round(share * (len(data) - 8 - int.from_bytes(data[:8], "little")))
    path.write_bytes(data[:-count] + bytes(count))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)


@pytest.fixture
def job(small_job, model):
    target = shutil.copytree(model, Path(small_job[1].partition("=")[2]).with_name("target"))
    small = ["eval.depths=[2]", "select.evaluations=1", "eval.lookup=false", "run.dir=run", "cache.dir=cache"]
    return ["distill", *small_job, f"target.model={target}", *small]


@pytest.mark.parametrize("family", ["eagle3", "lm"])
def test_a_damaged_draft_is_refused_and_its_run_restores_it(command, job, caplog, family):
    command(*job, f"drafter={family}")
    whole = WEIGHTS.read_bytes()
    origin = tiny.read("run/best/draftsmith.json")
    for damage, path in ((zero_tail, WEIGHTS), (truncate, WEIGHTS), (truncate, WEIGHTS.with_name("config.json"))):
        damage(path)
        for use in (["eval", *job[1:]], ["export", "format=native"]):
            with pytest.raises(SystemExit, match=rf"{path.name}(:| is damaged)"):
                command(*use, "draft=run", "run.dir=other")
        command(*job, f"drafter={family}")
        assert (WEIGHTS.read_bytes(), tiny.read("run/best/draftsmith.json")) == (whole, origin)
    assert caplog.text.count("It is restored") == caplog.text.count("This run is finished") == 3

    for path in Path("run").glob("**/model.safetensors"):
        flip(path)
    with pytest.raises(SystemExit, match="its checksum fails"):
        command(*job, f"drafter={family}", "drafter.init=run", "run.dir=later")
    with pytest.raises(SystemExit, match="its checkpoint is damaged or gone"):
        command(*job, f"drafter={family}")


def test_weights_that_a_user_saves_anew_open(command, job):
    command(*job)
    shutil.copytree("run/best", "mine")
    weights = load_file(WEIGHTS)
    save_file(weights | {"fc.weight": 2 * weights["fc.weight"]}, "mine/model.safetensors")
    command("eval", *job[1:], "draft=mine", "run.dir=other")
    assert tiny.read("other/report.json")["identical_outputs"] == 3


@pytest.mark.parametrize("kind", ["replies", "features"])
def test_a_damaged_cache_is_computed_again(command, job, caplog, kind):
    command(*job)
    (shard,) = Path("cache").glob(f"{kind}-*/*/*.safetensors")
    stored = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    flip(shard)
    command("prepare", *job[1:])
    (again,) = Path("cache").glob(f"{kind}-*/*/*.safetensors")
    assert f"{shard} is damaged" in caplog.text
    torch.testing.assert_close(load_file(again), stored)


def test_a_shard_with_no_checksum_opens_unless_it_ends_in_zeros(tmp_path):
    save_file({"a": torch.arange(1, 40)}, tmp_path / "old.safetensors")
    assert Store(tmp_path)["a"][-1] == 39
    zero_tail(tmp_path / "old.safetensors")
    assert "a" not in Store(tmp_path)


@pytest.mark.slow
def test_ranks_agree_on_a_damaged_shard(command, job):
    command("prepare", *job[1:])
    flip(next(Path("cache").glob("replies-*/*/*.safetensors")))
    ended = jobs.run(2, "prepare", *job[1:])
    assert ended.codes == [0, 0]
    assert "0 cached, 12 to write" in ended.logs[0]


def test_every_file_is_as_readable_as_the_umask_says_if_the_prompts_are_public(command, job, monkeypatch):
    monkeypatch.setattr("train.job.local_files", lambda config: [])
    before = os.umask(0o027)
    try:
        command(*job)
        command("export", "draft=run", "format=speculators", "run.dir=export")
    finally:
        os.umask(before)
    paths = [path for folder in ("run", "cache", "export") for path in Path(folder).rglob("[!.]*") if path.is_file()]
    assert {path.stat().st_mode & 0o777 for path in paths} == {0o640}


def test_broken_records_do_not_stop_a_run(command, job):
    command(*job)
    truncate(Path("run/data.json"))
    Path("run/best/scores.json").write_text("[1]")
    Path("run/metrics.jsonl").write_text("\0\0\n7\n" + Path("run/metrics.jsonl").read_text())
    command("eval", *job[1:], "draft=run", "run.dir=other")
    truncate(Path("other/data.json"))
    command("eval", *job[1:], "draft=run", "run.dir=other")
    assert tiny.read("other/report.json")["training_curve"] == tiny.read("run/report.json")["training_curve"] != []
    command(*job)
    assert tiny.read("run/data.json")["lengths"]["corpus_replies"]["count"] == 12
    assert Path("run/best/scores.json").exists()


def test_a_target_that_changed_in_place_gets_no_old_figures(command, job, caplog):
    command(*job)
    defaults = Path("target/generation_config.json")
    original = defaults.read_text()
    defaults.write_text(json.dumps(json.loads(original) | {"eos_token_id": [2, 9]}))
    with pytest.raises(SystemExit, match=r"stop tokens \(\[2\] -> \[2, 9\]\)"):
        command(*job)
    defaults.write_text(original)
    flip(Path("target/model.safetensors"))
    command("export", "draft=run", "format=native", "run.dir=export")
    assert "Nothing yet" in Path("export/native/README.md").read_text()
    assert "the card has depth 2 and no figures" in caplog.text
