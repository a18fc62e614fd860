"""Running out of memory in a step, and the worst-case step that comes before the replies."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from conf.compose import compose_config
from conf.schema import TrainConfig
from distill import Document, UserError
from distill.drafters import Corpus
from distill.objectives.loss import Loss
from eval.inputs import Inputs
from tests import jobs, tiny
from tests.shortage import Shortage
from train.data.feed import Feed
from train.rehearsal import longest_lengths, rehearse_step, worst_documents

CPU = torch.device("cpu")


def feed_of(documents, **settings):
    config = TrainConfig(batch_size=len(documents), **settings)
    return Feed(Corpus(documents, None), config, 0, CPU, splits=True)


def anchors_of(feed):
    return [sum(len(sample.anchors) for sample in micro.samples) for micro in feed.step(0).plan]


@pytest.mark.parametrize(("name", "backward"), [("eagle3", False), ("dspark", True), ("lm", True)])
def test_a_step_that_runs_out_of_memory_is_repeated_in_smaller_parts(target, name, backward, monkeypatch, caplog):
    roomy, short = (
        tiny.trainer(target, tiny.RECIPES[name], batch_size=6, micro_batch_anchors=40, optimizer="adamw") for _ in "ab"
    )
    expected = [roomy.step(step) for step in range(2)]
    Shortage(anchors=26, backward=backward, after=1).install(monkeypatch.setattr)
    for step in range(2):
        found = short.step(step)
        for key in ("train/loss", "train/grad_norm", "train/predicted_accept_length"):
            assert found[key] == pytest.approx(expected[step][key], rel=1e-3)
    assert max(anchors_of(short.feed)) <= 26
    assert short.sizes["chunk"] < roomy.sizes["chunk"]
    assert f"train.micro_batch_tokens={short.sizes['micro_batch_tokens']} " in caplog.text


def test_at_the_smallest_size_it_is_an_error_and_the_weights_are_as_they_were(target, monkeypatch):
    trainer = tiny.trainer(target, tiny.RECIPES["eagle3"])
    before = [parameter.clone() for parameter in trainer.drafter.parameters()]
    Shortage(anchors=0, backward=True).install(monkeypatch.setattr)
    with pytest.raises(UserError, match="ran out of memory in a training step"):
        trainer.step(0)
    assert (anchors_of(trainer.feed), trainer.sizes["chunk"]) == ([13] * 3, 64)
    assert_close(list(trainer.drafter.parameters()), before, atol=0, rtol=0)


def test_the_limit_on_anchors_cuts_a_single_reply_and_shrinking_cuts_it_further():
    feed = feed_of([Document((1,), (2,) * 1501)], micro_batch_anchors=1024)
    sizes = [anchors_of(feed)]
    while feed.shrink(0):
        sizes.append(anchors_of(feed))
    assert sizes == [[1024, 476], [512, 512, 476], [256] * 5 + [220]]


def test_the_worst_documents_fill_two_micro_batches_and_end_with_the_longest():
    train = TrainConfig(batch_size=256, micro_batch_tokens=8192, micro_batch_anchors=2048, max_anchors=512)
    *fillers, longest = worst_documents(train, 4096, 2048, vocab_size=9)
    assert (len(longest.prompt), len(longest.reply)) == (4096, 2048)
    feed = feed_of(fillers, micro_batch_tokens=8192, micro_batch_anchors=2048, max_anchors=512)
    assert anchors_of(feed) == [2048, 2048]
    assert [sum(sample.document.length for sample in micro.samples) for micro in feed.step(0).plan] == [8192, 8192]
    assert len(worst_documents(replace(train, batch_size=3), 4096, 2048, vocab_size=9)) == 3


@pytest.mark.parametrize(
    ("overrides", "context", "expected"),
    [
        ([], 4096, (300, 256)),
        (["replies.source=logged"], 4096, (300, 900)),
        (["replies.source=logged"], 512, (300, 212)),
    ],
)
def test_the_longest_lengths_come_from_the_data_and_fit_the_context(overrides, context, expected):
    summary = {"lengths": {"prompts": {"max": 300}, "replies": {"max": 900}}}
    assert longest_lengths(compose_config(overrides), summary, context) == expected


@pytest.mark.gpu
@pytest.mark.parametrize(("drafter", "ends_only"), [("eagle3", False), ("dflash", True), ("lm", False)])
def test_the_worst_step_lowers_the_sizes_and_leaves_no_trace(model, drafter, ends_only, monkeypatch):
    settings = "replies.max_new_tokens=21 train.micro_batch_tokens=160 train.micro_batch_anchors=80 eval.depths=[5]"
    overrides = [f"target.model={model}", f"drafter={drafter}", "runtime.device=cuda", "train.batch_size=16"]
    inputs = Inputs(compose_config([*overrides, *settings.split()]), ends_only=ends_only)
    summary = {"lengths": {"prompts": {"max": 30}}}
    assert rehearse_step(inputs, summary) == {}
    used = torch.cuda.memory_allocated()
    torch.manual_seed(123)
    states = torch.get_rng_state(), torch.cuda.get_rng_state()
    seen = []
    real = Loss.__call__
    monkeypatch.setattr(
        Loss, "__call__", lambda loss, *own: seen.append((loss.depth, max(own[1].lengths))) or real(loss, *own)
    )
    Shortage(anchors=45).install(monkeypatch.setattr)

    assert rehearse_step(inputs, summary)["micro_batch_tokens"] == 80
    assert seen[-1] == (inputs.config.drafter.deepening(5).depth, 50)
    assert torch.cuda.memory_allocated() == used
    assert_close((torch.get_rng_state(), torch.cuda.get_rng_state()), states)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "backward"),
    [
        ("drafter=eagle3", True),
        ("drafter=dspark distributed.fsdp=true", False),
        ("drafter=eagle3 distributed.fsdp=true runtime.training_precision=bf16", True),
        ("drafter=eagle3 target.shards=2 features.mode=online", False),
    ],
)
def test_when_one_rank_runs_out_of_memory_all_repeat_the_step(command, small_job, settings, backward):
    sizes = "train.batch_size=8 train.micro_batch_tokens=60 train.log_every=1 select.evaluations=1 run.test=false"
    job = ["distill", *small_job, *sizes.split(), *settings.split()]
    command(*job, "target.shards=1", "run.dir=one", "cache.dir=alone")
    ended = jobs.run(2, *job, "run.dir=two", fault=Shortage(anchors=14, backward=backward, after=3, rank=1))
    assert ended.codes == [0, 0]
    assert "the step is repeated" in ended.logs[0]
    assert jobs.losses("two") == pytest.approx(jobs.losses("one"), rel=3e-2 if "bf16" in settings else 2e-3)


@pytest.mark.slow
def test_when_one_rank_has_no_room_at_all_every_rank_says_so(small_job, command):
    ended = jobs.run(2, "distill", *small_job, "distributed.fsdp=true", "run.dir=run", fault=Shortage(0, rank=1))
    assert ended.codes == [1, 1]
    assert all("ran out of memory in a training step" in log for log in ended.logs)
    assert not Path("run/report.json").exists()
