"""Several ranks, over gloo on loopback."""

import signal
from pathlib import Path

import pytest

from tests import jobs
from tests.jobs import Fault, losses
from tests.tiny import read
from train.data.store import Store

pytestmark = pytest.mark.slow


@pytest.fixture
def job(small_job, command):
    settings = "train.log_every=1 select.evaluations=2 eval.depths=[2] eval.lookup=false train.micro_batch_tokens=40"
    return ["distill", *small_job, *settings.split(), "train.batch_size=5"]


@pytest.mark.parametrize(
    "settings",
    [
        "drafter=eagle3 drafter.train_head=true",
        "drafter=dspark drafter.layers=2 distributed.fsdp=true train.checkpoint_activations=true",
        "drafter=dflash2 drafter.layers=1 drafter.selector_rank=8",
        "drafter=dflash2_small drafter.vocab_size=40 distributed.fsdp=true train.checkpoint_activations=true",
        "drafter=lm drafter.train_embeddings=true distributed.fsdp=true",
        "drafter=eagle3 train.batch_size=1 distributed.fsdp=true",  # One rank never has a supervised token.
        "drafter=lm drafter.lora_rank=2 train.batch_size=1 sampling.temperature=1",
    ],
)
def test_two_ranks_give_the_losses_of_one(command, job, settings):
    command(*job, *settings.split(), "run.dir=one", "cache.dir=alone")
    ended = jobs.run(2, *job, *settings.split())

    assert ended.codes == [0, 0]
    (folder,) = Path("runs").glob("default-*")
    assert losses(folder) == pytest.approx(losses("one"), rel=2e-3)
    rows = [read(Path(run, "metrics.jsonl"))[-2] for run in (folder, "one")]
    for key in ("train/grad_norm", "select/accept_length", "select/predicted_accept_length"):
        assert rows[0][key] == pytest.approx(rows[1][key], rel=2e-2)
    assert ["Verdict" in log for log in ended.logs] == [True, False]
    (replies,) = Path("runs/cache").glob("replies-*/*")
    assert sorted(len(Store(replies)._open(shard).keys()) for shard in replies.iterdir()) == [6, 6]


def test_four_ranks_that_divide_muon_give_the_losses_of_one(command, job):
    command(*job, "train.optimizer=muon", "run.dir=one", "cache.dir=alone")
    assert jobs.run(4, *job, "train.optimizer=muon", "run.dir=run").codes == [0] * 4
    assert losses("run") == pytest.approx(losses("one"), rel=2e-3)


@pytest.mark.parametrize(("ranks", "features"), [(2, "cache"), (4, "online")])
def test_a_sharded_target_gives_the_same_run(command, job, ranks, features):
    command(*job, "run.dir=one", "cache.dir=alone")
    assert jobs.run(ranks, *job, "target.shards=2", f"features.mode={features}", "run.dir=run").codes == [0] * ranks
    assert losses("run") == pytest.approx(losses("one"), rel=2e-3)
    outputs = [[sample["output_ids"] for sample in read(f"{run}/samples.jsonl")] for run in ("run", "one")]
    assert outputs[0] == outputs[1]


@pytest.mark.parametrize(("fsdp", "number"), [(False, signal.SIGTERM), (True, signal.SIGUSR1)])
def test_a_signal_to_one_rank_saves_all_at_one_step_and_the_run_goes_on_exactly(job, fsdp, number):
    job = [*job, f"distributed.fsdp={fsdp}"]
    jobs.run(2, *job, "run.dir=whole")
    stopped = jobs.run(2, *job, "run.dir=run", fault=Fault("train.step.Trainer.step", 2, number, rank=1))
    assert stopped.codes == [128 + number] * 2
    assert [path.name for path in Path("run/states").iterdir()] == ["step-2.safetensors"]
    assert "Resuming after step 2" in jobs.run(2, *job, "run.dir=run").logs[0]
    assert jobs.result("run") == jobs.result("whole")


def test_a_run_goes_on_with_other_numbers_of_ranks(command, job):
    command(*job, "run.dir=whole")
    stop = Fault("train.step.Trainer.step", 2, signal.SIGTERM)
    jobs.run(2, *job, "run.dir=run", fault=stop)
    jobs.run(3, *job, "run.dir=run", "distributed.fsdp=true", fault=stop)
    assert len(losses("run")) == 4
    command(*job, "run.dir=run")
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-3)


def test_no_rank_times_out_while_another_prepares(job):
    slow = Fault("train.data.replies.ReplyCache.fill", sleep=6, rank=1)
    assert jobs.run(2, *job, "distributed.timeout_minutes=0.07", fault=slow).codes == [0, 0]


def test_the_shards_of_a_target_keep_the_jobs_timeout(job):
    stuck = Fault("distill.targets.target.Target.forward", sleep=9, rank=1)
    ended = jobs.run(4, *job, "target.shards=2", "distributed.timeout_minutes=0.08", fault=stuck)
    assert "Another rank stopped or does not answer" in ended.logs[0]


def test_a_lost_rank_ends_the_others_with_a_short_message(job):
    ended = jobs.run(2, *job, fault=Fault("train.step.Trainer.step", 2, signal.SIGKILL, rank=1))
    assert ended.codes == [1, -signal.SIGKILL]
    assert "Another rank stopped" in ended.logs[0]
    assert "Traceback" not in ended.logs[0]


def test_a_refusal_on_rank_0_reaches_all(job):
    Path("taken").write_text("")
    ended = jobs.run(2, *job, "run.dir=taken")
    assert ended.codes == [1, 1]
    assert all("which is a file" in log for log in ended.logs)


def test_the_other_commands_and_a_multirun_take_several_ranks(job):
    sharded = [*job[1:], "target.shards=2"]
    assert jobs.run(2, "eval", *sharded, "draft=lookup", "run.dir=eval").codes == [0, 0]
    assert read("eval/report.json")["identical_outputs"] == 3
    assert jobs.run(2, "plan", *sharded, "plan.max_batch=2", "run.dir=plan").codes == [0, 0]
    assert jobs.run(2, *job, "seed=1,2", "--multirun").codes == [0, 0]
    assert len(list(Path("runs").glob("default-*/report.json"))) == 2
