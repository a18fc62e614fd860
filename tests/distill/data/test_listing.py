"""Which files of a folder or a glob are data."""

import json

import pytest

from distill import UserError, digest
from distill.data import Source, source_files
from distill.data.files.sources import read_rows

STAMPED = json.dumps({"format_version": 1}, indent=2)


@pytest.fixture
def listed(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(names, path=".", split="train"):
        for name in names:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(names[name] if isinstance(names, dict) else "")
        return list(map(str, source_files(Source(path, split=split))))

    return run


@pytest.mark.parametrize("path", [".", "**/*.jsonl"])
@pytest.mark.parametrize("held", ["test.jsonl", "val.jsonl", "TestSet.jsonl", "held-out.jsonl", "eval/a.jsonl"])
def test_another_split_beside_unmarked_files_is_for_the_test_alone(listed, held, path):
    assert listed([held, "prompts.jsonl", "latest.jsonl"], path) == ["latest.jsonl", "prompts.jsonl"]
    assert listed([], path, split="test") == [held]


def test_a_word_that_all_files_share_marks_no_split(listed):
    assert listed(["dev-1.jsonl", "dev-2.jsonl", "dev-test.jsonl"]) == ["dev-1.jsonl", "dev-2.jsonl"]
    assert listed([], "*test*") == ["dev-test.jsonl"]


def test_several_held_out_splits_need_a_choice(listed):
    with pytest.raises(UserError, match="holds the splits dev, val"):
        listed(["a.jsonl", "dev.jsonl", "val.jsonl"], split="test")


@pytest.mark.parametrize("path", [".", "*", "**/*"])
@pytest.mark.parametrize("folder", [".", "elsewhere"])
def test_output_is_no_data_wherever_it_lies(listed, caplog, folder, path):
    outputs = dict.fromkeys(["plan.json", "prompts.json", "gguf/export.json"], STAMPED)
    others = ["samples.jsonl", "metrics.jsonl", "checkpoints/1/merges.txt", "gguf/vocab.json"]
    others += [f"prompts-v1/{digest(1)}/prompts.jsonl", f"held-out-v1/{digest(1)}.json"]
    others += ["drawings-v1/train-8/rows.jsonl", f"images-v1/ab/{digest(1)}.json"]
    others += [f"x/wandb/offline-run-20250101_000000-a/{name}" for name in ("run-a.wandb", "files/requirements.txt")]
    others += ["outputs/1/.hydra/config.yaml", "outputs/1/main.log", "outputs/multirun.yaml"]
    others += ["stopped/.lock", "stopped/engine/server.log", "stopped/engine/measurements/a.json"]
    others += ["model/config.json", "model/model.safetensors", "model/tokenizer.json"]
    files = {f"{folder}/{name}": text for name, text in (outputs | dict.fromkeys(others, "")).items()}
    own = sorted(["mine/samples.jsonl", "mine/data.json", "mine/prompts-v1/a.txt", "mine/wandb/a.csv", "z.jsonl"])
    assert listed(files | dict.fromkeys(own, ""), path) == own
    list(read_rows(Source(path)))
    assert "Passed over" not in caplog.text


def test_a_finished_run_leaves_no_data_behind(command, small_job, tmp_path):
    before = source_files(Source(str(tmp_path)))
    command("distill", *small_job, "data.path=.", "run.dir=.", "cache.dir=kept")
    command("export", "draft=best", "format=native", "run.dir=exported")
    assert list(tmp_path.rglob("samples.jsonl"))
    assert source_files(Source(str(tmp_path))) == before
