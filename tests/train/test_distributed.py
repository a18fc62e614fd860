"""Several ranks, over gloo on loopback."""

import re
import signal
from pathlib import Path

import pytest
from safetensors.torch import load_file

from tests import jobs
from tests.exchanges import ExchangePrinter
from tests.jobs import Fault, losses
from tests.tiny import read

pytestmark = pytest.mark.slow


@pytest.fixture
def job(small_job, command):
    settings = "train.log_every=1 select.evaluations=2 eval.depths=[2] eval.lookup=false train.micro_batch_tokens=40"
    return ["distill", *small_job, *settings.split(), "train.batch_size=5"]


@pytest.mark.parametrize(
    "settings",
    [
        "drafter=dflash2_small drafter.vocab_size=40 distributed.fsdp=true train.checkpoint_activations=true",
        "drafter=lm drafter.lora_rank=2 train.batch_size=1 sampling.temperature=1",  # One rank never has a token.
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
    assert sorted(len(load_file(shard)) for shard in replies.iterdir()) == [6, 6]


def test_four_ranks_that_divide_muon_give_the_losses_of_one(command, job):
    job += ["train.optimizer=muon", "drafter=dflash2", "drafter.layers=1", "drafter.selector_rank=8", "run.test=false"]
    command(*job, "run.dir=one", "cache.dir=alone")
    assert jobs.run(4, *job, "run.dir=run").codes == [0] * 4
    assert losses("run") == pytest.approx(losses("one"), rel=2e-3)


def test_fsdp_gathers_once_a_step_in_the_training_precision_and_reduces_once_in_fp32(job):
    settings = "distributed.fsdp=true runtime.training_precision=bf16 train.micro_batch_tokens=10 run.test=false"
    ended = jobs.run(2, *job, *settings.split(), fault=ExchangePrinter())
    assert ended.codes == [0, 0]
    assert re.findall(r"exchange: (\w+ \S+)", ended.logs[0]) == ["gather torch.bfloat16", "reduce torch.float32"] * 6


def outputs(folder):
    return [sample["output_ids"] for sample in read(Path(folder, "samples.jsonl"))]


def test_two_replicas_of_a_sharded_target_give_the_same_run(command, job):
    job += ["drafter=lm", "drafter.train_embeddings=true"]
    command(*job, "run.dir=one", "cache.dir=alone")
    ended = jobs.run(4, *job, "target.shards=2", "features.mode=online", "distributed.fsdp=true", "run.dir=run")
    assert ended.codes == [0] * 4
    assert losses("run") == pytest.approx(losses("one"), rel=2e-3)
    assert outputs("run") == outputs("one")


def test_each_job_of_a_multirun_on_a_sharded_target_gives_the_same_run(command, job):
    job += ["drafter.train_head=true"]
    command(*job, "seed=2", "run.dir=one", "cache.dir=alone")
    assert jobs.run(2, *job, "target.shards=2", "features.mode=cache", "seed=1,2", "--multirun").codes == [0, 0]
    folders = {read(folder / "settings.json")["config"]["seed"]: folder for folder in Path("runs").glob("default-*")}
    assert (folders[1] / "report.json").exists()
    assert losses(folders[2]) == pytest.approx(losses("one"), rel=2e-3)
    assert outputs(folders[2]) == outputs("one")


def test_ranks_wait_for_a_slow_one_and_a_signal_to_one_saves_all_so_that_the_run_goes_on_exactly(command, job):
    job += ["train.batch_size=1", "run.test=false"]  # One rank never has a supervised token.
    command(*job, "run.dir=one", "cache.dir=alone")
    job += ["distributed.fsdp=true"]
    slow = Fault("train.data.replies.ReplyCache.fill", sleep=4, rank=1)
    assert jobs.run(2, *job, "run.dir=whole", "distributed.timeout_minutes=0.05", fault=slow).codes == [0, 0]
    assert losses("whole") == pytest.approx(losses("one"), rel=2e-3)

    stopped = jobs.run(2, *job, "run.dir=run", fault=Fault("train.step.Trainer.step", 2, signal.SIGUSR1, rank=1))
    assert stopped.codes == [128 + signal.SIGUSR1] * 2
    assert [path.name for path in Path("run/states").iterdir()] == ["step-2.safetensors"]
    assert "Resuming after step 2" in jobs.run(2, *job, "run.dir=run").logs[0]
    assert jobs.result("run") == jobs.result("whole")


def test_a_run_goes_on_with_other_numbers_of_ranks_and_a_lost_one_ends_the_others_with_a_short_message(command, job):
    job += ["drafter=dspark", "drafter.layers=2", "run.test=false"]
    command(*job, "run.dir=whole")
    job += ["run.dir=run"]
    stop = Fault("train.step.Trainer.step", 2, signal.SIGTERM)
    ended = jobs.run(3, *job, "distributed.fsdp=true", "train.checkpoint_activations=true", fault=stop)
    assert ended.codes == [128 + signal.SIGTERM] * 3

    ended = jobs.run(2, *job, fault=Fault("train.step.Trainer.step", 2, signal.SIGKILL, rank=1))
    assert ended.codes == [1, -signal.SIGKILL]
    assert "Another rank stopped" in ended.logs[0]
    assert "Traceback" not in ended.logs[0]
    assert len(losses("run")) == 3

    command(*job)
    assert losses("run") == pytest.approx(losses("whole"), rel=1e-3)


def test_the_shards_of_a_target_keep_the_jobs_timeout(job):
    stuck = Fault("distill.targets.Target.forward", sleep=5, rank=1)
    ended = jobs.run(4, *job, "target.shards=2", "distributed.timeout_minutes=0.05", fault=stuck)
    assert "Another rank stopped or does not answer" in ended.logs[0]


def test_a_refusal_on_rank_0_reaches_all(job):
    Path("taken").write_text("")
    ended = jobs.run(2, *job, "run.dir=taken")
    assert ended.codes == [1, 1]
    assert all("which is a file" in log for log in ended.logs)


def test_the_other_commands_take_several_ranks(job):
    sharded = [*job[1:], "target.shards=2"]
    assert jobs.run(2, "eval", *sharded, "draft=lookup", "run.dir=eval").codes == [0, 0]
    assert read("eval/report.json")["identical_outputs"] == 3
    assert jobs.run(2, "plan", *sharded, "plan.max_batch=2", "run.dir=plan").codes == [0, 0]
