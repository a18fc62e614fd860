"""What a run survives."""

import json
import resource
import shutil
import sys
import threading
from pathlib import Path
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file, save_file

from distill.data import Renderer
from distill.targets import Pretrained
from distill.targets.generation import ReplyWriter
from eval.measure import Bench
from tests import chats, jobs, tiny
from tests.jobs import Fault
from tests.train.made_once import made_once
from train.data.replies import ReplyCache
from train.distributed import Parallel
from train.step import Trainer
from train.stored import resume


@pytest.fixture
def job(small_job, command):
    settings = "train.log_every=1 select.evaluations=3 select.finalists=1 eval.lookup=false sampling.temperature=0.8"
    small = "data.path=prompts.jsonl replies.batch_size=4 eval.depths=[2] eval.limit=2 select.limit=1"
    return ["distill", *small_job, *settings.split(), *small.split()]


@pytest.fixture
def interrupted(command, job, tmp_path_factory):
    """A run with snapshots after steps 2 and 4, and an unbroken one."""

    def make():
        command(*job, "run.dir=whole")
        jobs.interrupt(command, 5, *job, "run.dir=run")

    made_once(tmp_path_factory, "interrupted", make)


@pytest.mark.slow
def test_after_kill_9_in_every_stage_the_run_ends_bit_for_bit_as_an_unbroken_one(job, monkeypatch):
    jobs.run(1, *job, "run.dir=whole", "cache.dir=other")
    stages = {
        "reading": Fault("train.stages.start.write_summary"),
        "replies": Fault("train.data.store.Store.__setitem__", 9),
        "between the caches": Fault("train.data.store.save_with_checksum", 2),
        "keeping the corpus": Fault("train.data.stored_corpus.save_with_checksum"),
        "training": Fault("train.step.Trainer.step", 4),
        "saving a checkpoint": Fault("train.stages.training.write_origin"),
        "saving a snapshot": Fault("distill.checksums.save_file", 2, after=True),
        "retention": Fault("train.stored.resume.keep_checkpoints"),
        "selection": Fault("train.distill.select_draft"),
        "copying the winner": Fault("shutil.copyfile", 2),
        "test": Fault("eval.report.files.write_report"),
    }
    for stage, fault in stages.items():
        assert jobs.run(1, *job, "run.dir=run", fault=fault._replace(signal=SIGKILL)).codes == [-SIGKILL], stage
        assert bool(list(Path("run/states").glob(".*.partial"))) == (stage == "saving a snapshot"), stage
    assert jobs.run(1, *job, "run.dir=run").codes == [0]
    assert jobs.result("run") == jobs.result("whole")
    assert Path("run/best/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    assert not list(Path("run").rglob(".*.partial"))


@pytest.mark.parametrize(("damaged", "step"), [([], 4), ([4], 2), ([2, 4], 0)])
def test_a_damaged_snapshot_is_set_aside_for_the_one_before(target, tmp_path, damaged, step):
    trainer = tiny.trainer(target, tiny.RECIPES["eagle3"])
    with resume.Saver(tmp_path, trainer) as saver:
        saver.save(resume.Progress(2))
        saver.save(resume.Progress(4))
    paths = [tmp_path / f"states/step-{number}.safetensors" for number in damaged]
    for path in paths:
        path.write_bytes(path.read_bytes()[:-100])
    assert resume.load_snapshot(tmp_path, trainer).step == step
    assert sorted(tmp_path.glob("states/*.damaged")) == [path.with_suffix(".damaged") for path in paths]


def test_a_run_outlives_damage_to_its_snapshot_its_corpus_and_its_prompts(command, job, interrupted, caplog):
    prompts = Path("run/prompts.json")
    prompts.write_bytes(prompts.read_bytes().replace(b'"content"', b'"cnntent"'))
    for path in (Path("run/states/step-4.safetensors"), Path("run/corpus.safetensors")):
        data = path.read_bytes()
        path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))
    command(*job, "run.dir=run")
    assert "step-4.safetensors is damaged" in caplog.text
    assert "Resuming after step 2" in caplog.text
    assert jobs.result("run") == jobs.result("whole")
    assert Path("run/corpus.safetensors").read_bytes() == Path("whole/corpus.safetensors").read_bytes()
    assert tiny.read(prompts)["kept"]["test"] == tiny.read("whole/prompts.json")["kept"]["test"]


def test_a_damaged_finalist_costs_no_training(command, job, interrupted, caplog):
    for path in Path("run").glob("checkpoints/*/*.safetensors"):
        path.write_bytes(path.read_bytes()[:-1] + b"?")
    command(*job, "run.dir=run")
    assert "no finalist any more" in caplog.text
    assert "Resuming after step 4" in caplog.text
    assert jobs.losses("run") == jobs.losses("whole")


def test_what_other_jobs_add_to_the_cache_does_not_change_a_runs_replies(command, job, interrupted):
    (shard,) = Path("runs/cache").glob("replies-*/*/*.safetensors")
    others = {key: reply.flip(0) for key, reply in load_file(shard).items()}
    for name in ("0", "z"):
        save_file(others, shard.with_stem(name))
    command(*job, "run.dir=run")
    assert jobs.result("run") == jobs.result("whole")


def test_a_restart_needs_neither_the_tokenizers_work_nor_the_cache(command, job, interrupted, monkeypatch):
    shutil.rmtree("runs/cache")
    monkeypatch.delattr(Renderer, "conversations")
    monkeypatch.delattr(ReplyCache, "fill")
    command(*job, "run.dir=run", "features.mode=online")
    assert jobs.losses("run") == pytest.approx(jobs.losses("whole"), rel=1e-3)
    assert tiny.read("run/report.json")["tested_on"] == tiny.read("whole/report.json")["tested_on"]


def test_a_hub_data_set_that_changes_before_the_replies_are_written_is_refused(command, job, monkeypatch):
    rows = [{"prompt": f"w{n} w{n + 1}"} for n in range(3, 30)]
    monkeypatch.setattr("datasets.load_dataset", lambda *_, **__: rows)
    job = [*job, "data.path=team/prompts", "run.dir=run"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(ReplyCache, "fill", lambda *_, **__: sys.exit(143))
        command(*job)
    rows += [{"prompt": f"w{n} w{n}"} for n in range(3, 60)]
    with pytest.raises(SystemExit, match="the prompts' content"):
        command(*job)


def test_kept_prompts_of_every_kind_come_back_as_they_were(command, job, tmp_path):
    rows = [{"turns": ["w5", "w6"]}, {"prompt_ids": [1, 7], "output_ids": [8, 2]}, {"prompt_ids": [1, 9]}]
    rows.append({"messages": chats.said("w8", "w9"), "tools": [{"name": "f"}], "category": "c"})
    job = [*job, f"eval.path={tiny.write_rows(tmp_path / 'test.jsonl', rows)}", "eval.limit=4", "run.dir=run"]
    command(*job)
    before = Path("run/samples.jsonl").read_text()
    command(*job)
    assert Path("run/samples.jsonl").read_text() == before  # Another test would have other times.
    with (tmp_path / "prompts.jsonl").open("a") as file:
        file.writelines(json.dumps({"prompt": f"w{n} w{n}"}) + "\n" for n in range(3, 60))
    with pytest.raises(SystemExit, match="the prompts' content"):
        command(*job)


def test_training_goes_on_while_a_snapshot_of_the_step_before_is_written(command, job, interrupted, monkeypatch):
    save = resume.save_with_checksum
    update = Trainer.update
    moved = threading.Event()

    def slowly(*arguments):
        assert moved.wait(20)
        save(*arguments)

    def stopping(trainer, step):
        lr = update(trainer, step)
        if step == 1:
            moved.set()
            raise KeyboardInterrupt
        return lr

    job = [*job, "run.dir=early"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(resume, "save_with_checksum", slowly)
        patch.setattr(Trainer, "update", stopping)
        command(*job, "train.save_minutes=1e-9")
    assert [path.name for path in Path("early/states").iterdir()] == ["step-1.safetensors"]
    command(*job)
    assert jobs.result("early") == jobs.result("whole")


def test_the_test_can_be_left_to_a_later_job(command, job, interrupted, monkeypatch):
    command(*job, "run.dir=run", "run.test=false")
    assert (Path("run/best").is_dir(), Path("run/report.json").exists()) == (True, False)
    monkeypatch.delattr(Trainer, "__init__")
    command(*job, "run.dir=run")
    assert tiny.read("run/report.json")["checkpoint"] == tiny.read("run/selection.json")["checkpoint"]


def test_a_write_that_finds_no_room_loses_nothing(command, job, interrupted):
    before = Path("run/states/step-4.safetensors").read_bytes()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) - 1000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=r"no room to write .*step-6"):
            command(*job, "run.dir=run")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert Path("run/states/step-4.safetensors").read_bytes() == before
    command(*job, "run.dir=run")
    assert jobs.result("run") == jobs.result("whole")
    assert sorted(path.name for path in Path("run/states").iterdir()) == ["step-4.safetensors", "step-6.safetensors"]


def test_weights_that_overflow_are_never_saved(command, job, monkeypatch):
    update = Trainer.update

    def overflowing(trainer, step):
        lr = update(trainer, step)
        if step == 3:
            trainer.drafter.norm.weight.data[0] = torch.inf
        return lr

    monkeypatch.setattr(Trainer, "update", overflowing)
    with pytest.raises(SystemExit, match="not finite after step 4"):
        command(*job, "run.dir=run")
    assert {path.stem for path in Path("run").glob("*/step-*")} == {"step-2"}
    assert not Path("run/best").exists()


@pytest.mark.parametrize(
    ("owner", "name", "setting"),
    [
        (Pretrained, "load", "target.shards"),
        (ReplyWriter, "batch_rows", "replies.batch_size"),
        (Parallel, "backward", "train.micro_batch_tokens"),
        (Bench, "count", "distributed.fsdp"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(command, job, monkeypatch, owner, name, setting):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, exhausted)
    with pytest.raises(SystemExit, match=f"out of memory.*{setting}"):
        command(*job)
