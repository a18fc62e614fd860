"""What a run survives."""

import resource
from pathlib import Path
from signal import SIGKILL

import pytest
import torch
from safetensors.torch import load_file, save_file

from distill.generation import ReplyWriter
from distill.pretrained import Pretrained
from tests import jobs
from tests.jobs import Fault
from train.distributed import Parallel
from train.step import Trainer


@pytest.fixture
def job(small_job, command):
    settings = "train.log_every=1 select.evaluations=3 select.finalists=1 eval.lookup=false sampling.temperature=0.8"
    return ["distill", *small_job, *settings.split(), "replies.batch_size=4"]


@pytest.fixture
def interrupted(command, job, monkeypatch):
    """A run with states after steps 2 and 4, and an unbroken one."""
    command(*job, "run.dir=whole")
    step = Trainer.step

    def stopping(trainer, number):
        if number == 5:
            raise KeyboardInterrupt
        return step(trainer, number)

    with monkeypatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr(Trainer, "step", stopping)
        command(*job, "run.dir=run")


@pytest.mark.slow
def test_after_kill_9_in_every_stage_the_run_ends_bit_for_bit_as_an_unbroken_one(job, monkeypatch):
    jobs.run(1, *job, "run.dir=whole", "cache.dir=other")
    stages = {
        "reading": Fault("train.prepare.write_json"),
        "replies": Fault("train.store.Store.__setitem__", 9),
        "between the caches": Fault("train.store.save_file", 2),
        "training": Fault("train.step.Trainer.step", 4),
        "saving a checkpoint": Fault("train.distill.write_origin"),
        "saving a state": Fault("train.resume.save_file", after=True),
        "retention": Fault("train.resume.keep_checkpoints"),
        "selection": Fault("train.distill._select"),
        "copying the winner": Fault("shutil.copyfile", 2),
        "test": Fault("eval.run.write_report"),
    }
    for stage, fault in stages.items():
        assert jobs.run(1, *job, "run.dir=run", fault=fault._replace(signal=SIGKILL)).codes == [-SIGKILL], stage
        assert bool(list(Path("run/states").glob(".*.partial"))) == (stage == "saving a state"), stage
    assert jobs.run(1, *job, "run.dir=run").codes == [0]
    assert jobs.result("run") == jobs.result("whole")
    assert Path("run/best/model.safetensors").read_bytes() == Path("whole/best/model.safetensors").read_bytes()
    assert not list(Path("run").rglob(".*.partial"))


@pytest.mark.parametrize("damage", ["cut", "flipped", "both"])
def test_a_damaged_state_is_set_aside_for_the_one_before(command, job, interrupted, caplog, damage):
    states = sorted(Path("run/states").iterdir())
    assert [path.name for path in states] == ["step-2.safetensors", "step-4.safetensors"]
    for path in states if damage == "both" else states[1:]:
        data = path.read_bytes()
        path.write_bytes(data[:-100] if damage == "cut" else data[:-1] + bytes([data[-1] ^ 1]))
    command(*job, "run.dir=run")
    assert "step-4.safetensors is damaged" in caplog.text
    assert ("Resuming after step 2" in caplog.text) == (damage in ("cut", "flipped"))
    assert Path("run/states/step-4.damaged").exists()
    assert jobs.result("run") == jobs.result("whole")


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


def test_a_write_that_finds_no_room_loses_nothing(command, job, interrupted):
    before, limits = Path("run/states/step-4.safetensors").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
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
        (ReplyWriter, "_advance", "replies.batch_size"),
        (Parallel, "backward", "train.micro_batch_tokens"),
    ],
)
def test_running_out_of_memory_names_the_setting_to_lower(command, job, monkeypatch, owner, name, setting):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(owner, name, exhausted)
    with pytest.raises(SystemExit, match=f"out of memory.*{setting}"):
        command(*job)
