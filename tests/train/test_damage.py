"""What a run stores is checked before it is trusted."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from distill import UserError, digest
from distill.checksums import HASHES_FILE, add_checksums, find_damage, folder_checksum, save_weights
from distill.drafters import load_draft
from distill.run import RunFolder
from distill.run.leaks import write_hashes
from tests import jobs, tiny
from tests.train.made_once import made_once
from train.data.store import Store
from train.stored.best import restore_if_damaged

WEIGHTS = Path("run/best/model.safetensors")


def zero_tail(path):
    path.write_bytes(path.read_bytes()[:-64] + bytes(64))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-40])


def flip(path):
    data = bytearray(path.read_bytes())
    data[-50] ^= 1
    path.write_bytes(data)


def lose_checksum(path):
    path.write_bytes(path.read_bytes().replace(b"checksum", b"checksun"))


@pytest.fixture
def stored(tmp_path):
    """A folder with a file of each kind that has a check."""
    save_weights(tmp_path / "model.safetensors", {"weight": torch.arange(1.0, 100.0)})
    write_hashes(tmp_path, np.arange(1, 100, dtype=np.uint64))
    kept = {"test": ["a prompt " * 20]}
    RunFolder(tmp_path).write("prompts.json", {"checksum": digest(kept), "kept": kept})
    RunFolder(tmp_path).write("config.json", kept)
    return tmp_path


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, zero_tail) for name in ("model.safetensors", HASHES_FILE, "prompts.json", "config.json")),
        *((name, truncate) for name in ("model.safetensors", HASHES_FILE, "prompts.json", "config.json")),
        *((name, flip) for name in ("model.safetensors", HASHES_FILE, "prompts.json")),
    ],
)
def test_damage_is_found_in_a_file_and_in_its_folder(stored, name, damage):
    assert find_damage(stored) is None
    damage(stored / name)
    assert find_damage(stored) == f"{name}: {find_damage(stored / name)}"


@pytest.mark.parametrize("damage", [flip, Path.unlink])
def test_a_folders_checksum_shows_what_its_files_cannot(stored, damage):
    checksum = folder_checksum(stored)
    assert find_damage(stored, checksum=checksum) is None
    damage(stored / "config.json")
    assert find_damage(stored) is None
    assert find_damage(stored, checksum=checksum) == "its checksum fails"


def test_tensors_that_others_saved_pass_until_they_need_or_get_a_checksum(tmp_path):
    path = tmp_path / "model.safetensors"
    save_file({"weight": torch.arange(1.0, 100.0)}, path)
    assert find_damage(path) is None
    assert find_damage(path, needs_checksum=True) == "it has no checksum"
    add_checksums(tmp_path)
    assert find_damage(path, needs_checksum=True) is None


def test_the_files_of_a_newer_release_are_refused_and_not_taken_for_damaged(tmp_path):
    save_file({"a": torch.ones(1)}, tmp_path / "a.safetensors", {"format_version": "2", "checksum": "0"})
    with pytest.raises(UserError, match="newer Draftsmith"):
        find_damage(tmp_path / "a.safetensors")
    RunFolder(tmp_path).write("report.json", {"format_version": 2})
    with pytest.raises(UserError, match="newer Draftsmith"):
        RunFolder(tmp_path).read("report.json")


@pytest.mark.parametrize("family", ["eagle3", "lm"])
def test_a_damaged_draft_is_refused_and_one_that_a_user_saves_anew_opens(target, tmp_path, family):
    tiny.trainer(target, tiny.RECIPES[family]).drafter.save(tmp_path)
    path = tmp_path / "model.safetensors"
    weights = {name: 2 * tensor if tensor.is_floating_point() else tensor for name, tensor in load_file(path).items()}
    flip(path)
    with pytest.raises(UserError, match=r"model\.safetensors is damaged \(its checksum fails\)"):
        load_draft(str(tmp_path), target)
    save_file(weights, path, {"format": "pt"})
    load_draft(str(tmp_path), target)


def test_a_damaged_shard_is_set_aside_and_one_with_no_checksum_opens(tmp_path):
    with Store(tmp_path) as store:
        store["ours"] = torch.arange(40)
    (shard,) = tmp_path.iterdir()
    flip(shard)
    save_file({"other": torch.arange(40)}, tmp_path / "other.safetensors")
    store = Store(tmp_path)
    assert "ours" not in store
    assert shard.with_suffix(".damaged").exists()
    assert store["other"][-1] == 39


@pytest.fixture
def job(command, small_job):
    small = ["eval.depths=[2]", "select.evaluations=1", "eval.lookup=false", "run.dir=run", "cache.dir=cache"]
    return [*small_job, "data.path=prompts.jsonl", *small]


@pytest.fixture
def finished(command, job, tmp_path_factory):
    made_once(tmp_path_factory, "finished for damage", lambda: command("distill", *job))


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("model.safetensors", zero_tail),
        ("model.safetensors", lose_checksum),
        ("config.json", truncate),
        ("draftsmith.json", truncate),
        (HASHES_FILE, zero_tail),
        ("tokenizer.json", Path.unlink),
    ],
)
def test_a_damaged_best_is_restored_from_its_checkpoint(finished, name, damage):
    whole = {path: path.read_bytes() for path in Path("run/best").iterdir()}
    damage(Path("run/best", name))
    restore_if_damaged(Path("run"))
    assert {path: path.read_bytes() for path in Path("run/best").iterdir()} == whole
    assert Path("run/best.damaged").is_dir()


def test_the_commands_refuse_a_damaged_draft_and_its_run_restores_it(command, job, finished, caplog):
    whole = WEIGHTS.read_bytes()
    flip(WEIGHTS)
    for use in (["eval", *job, "draft=run"], ["export", "format=native", "draft=run"]):
        with pytest.raises(SystemExit, match=r"model\.safetensors is damaged"):
            command(*use, "run.dir=other")
    command("distill", *job)
    assert WEIGHTS.read_bytes() == whole
    assert "This run is finished" in caplog.text

    for path in Path("run").glob("**/model.safetensors"):
        flip(path)
    with pytest.raises(SystemExit, match="its checksum fails"):
        command("distill", *job, "drafter.init=run", "run.dir=later")
    with pytest.raises(UserError, match="its checkpoint is damaged or gone"):
        restore_if_damaged(Path("run"))


@pytest.mark.parametrize("kind", ["replies", "features"])
def test_a_damaged_cache_is_computed_again(command, job, finished, caplog, kind):
    (shard,) = Path("cache").glob(f"{kind}-*/*/*.safetensors")
    stored = {name: tensor.clone() for name, tensor in load_file(shard).items()}
    flip(shard)
    command("prepare", *job)
    (again,) = Path("cache").glob(f"{kind}-*/*/*.safetensors")
    assert f"{shard} is damaged" in caplog.text
    torch.testing.assert_close(load_file(again), stored)


@pytest.mark.slow
def test_ranks_agree_on_a_damaged_shard(job, finished):
    flip(next(Path("cache").glob("replies-*/*/*.safetensors")))
    ended = jobs.run(2, "prepare", *job)
    assert ended.codes == [0, 0]
    assert "0 cached, 12 to write" in ended.logs[0]


def test_broken_records_do_not_stop_a_run(command, job, finished):
    truncate(Path("run/data.json"))
    Path("run/best/scores.json").write_text("[1]")
    Path("run/metrics.jsonl").write_text("\0\0\n7\n" + Path("run/metrics.jsonl").read_text())
    Path("other").mkdir()
    shutil.copy("run/data.json", "other")
    Path("other/samples.jsonl").touch()  # Only the start of data.json shows that this is ours.
    command("eval", *job, "draft=run", "run.dir=other")
    assert tiny.read("other/report.json")["training_curve"] == tiny.read("run/report.json")["training_curve"] != []
    command("distill", *job)
    assert tiny.read("run/data.json")["lengths"]["corpus_replies"]["count"] == 12
    assert Path("run/best/scores.json").exists()


def test_a_target_that_changed_in_place_gets_no_old_figures(command, job, model, caplog):
    job.append(f"target.model={shutil.copytree(model, Path('target').absolute())}")
    command("distill", *job)
    defaults = Path("target/generation_config.json")
    original = defaults.read_text()
    defaults.write_text(json.dumps(json.loads(original) | {"eos_token_id": [2, 9]}))
    with pytest.raises(SystemExit, match=r"stop tokens \(\[2\] -> \[2, 9\]\)"):
        command("distill", *job)
    defaults.write_text(original)
    flip(Path("target/model.safetensors"))
    command("export", "draft=run", "format=native", "run.dir=export")
    assert "Nothing yet" in Path("export/native/README.md").read_text()
    assert "the card has depth 2 and no figures" in caplog.text


def test_a_shard_with_no_checksum_that_ends_in_zeros_is_set_aside(tmp_path):
    save_file({"cut": torch.tensor([1] * 20 + [0] * 20)}, tmp_path / "a.safetensors")
    save_file({"whole": torch.ones(40)}, tmp_path / "b.safetensors")
    store = Store(tmp_path)
    store.sync()
    assert ("cut" in store, "whole" in store) == (False, True)


def test_weights_that_the_user_saved_before_the_test_stay_in_a_finished_run(command, small_job):
    job = "distill", *small_job, "run.dir=run"
    command(*job, "run.test=false")
    path = Path("run/best/model.safetensors")
    save_file({name: 2 * x if x.ndim == 2 else x for name, x in load_file(path).items()}, path, {"format": "pt"})
    own = path.read_bytes()
    command(*job)
    command(*job)
    assert path.read_bytes() == own
