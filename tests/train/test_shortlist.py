"""A step scores only the frequent tokens and those of its own documents."""

import pytest
import torch
from torch.testing import assert_close

import draftsmith
from distill import Batch, Document
from distill.drafters.eagle3 import Eagle3Recipe
from distill.errors import UserError
from tests import jobs, tiny
from train import shortlist


@pytest.fixture(autouse=True)
def small_buckets(monkeypatch):
    monkeypatch.setattr(shortlist, "BUCKET", 4)


def test_it_holds_the_frequent_tokens_and_the_documents_own_and_is_filled_by_frequency(target):
    teacher = tiny.trainer(target, Eagle3Recipe()).loss.teacher
    corpus = [Document((1,), (token,) * token) for token in range(10, 60)]
    rows = shortlist.Shortlist(teacher, corpus, frequent=3).rows([Document((1, 7), (12, 58, 30))])
    assert rows.tolist() == [7, 12, 30, 55, 56, 57, 58, 59]


def test_the_loss_is_the_divergence_on_those_tokens_and_does_not_depend_on_the_micro_batches(target):
    recipe = Eagle3Recipe(depth=1, deep_share=0.0, vocab_size=50)
    data = tiny.corpus(target, recipe, length=6)
    whole, cut = (tiny.trainer(target, recipe, data, shortlist=4, micro_batch_tokens=size) for size in (1000, 10))
    loss, _ = whole.accumulate(0)
    assert_close(cut.accumulate(0)[0], loss)
    assert_close(*([each.grad for each in trainer.drafter.midlayer.parameters()] for trainer in (whole, cut)))

    documents = [sample.document for sample in whole.feed.step(0).samples]
    tokens = whole.loss.narrowed.teacher.vocabulary
    assert len(tokens) < 40
    batch = Batch.pack(documents, tokens.device)
    features = data.features(documents)
    states = whole.drafter.unroll(batch, features.taps, 1).states[:, 0]
    log_q = whole.drafter.logits(states, None)[:, torch.isin(whole.drafter.vocabulary, tokens)].log_softmax(-1)
    log_p = target.logits(features.final[batch.anchors])[:, tokens].log_softmax(-1)
    assert_close(loss, (log_p.exp() * (log_p - log_q)).sum(-1).mean().detach())


@pytest.mark.parametrize("fsdp", [pytest.param("true", marks=pytest.mark.slow), "false"])
def test_two_ranks_take_the_steps_of_one(command, tmp_path, small_job, monkeypatch, fsdp):
    monkeypatch.setattr(shortlist, "BUCKET", 256)  # As in the ranks' processes.
    model = tiny.save_model(tmp_path / "wide", tokens=2200)
    job = "distill", *small_job, f"target.model={model}", "run.test=false", "train.batch_size=32", "data.limit=32"
    job = *job, "replies.per_prompt=1", "train.max_steps=2", "select.evaluations=1"
    command(*job, "run.dir=one")
    assert tiny.read("one/settings.json")["derived"]["train.shortlist"]["value"] == 1024
    command(*job, "train.shortlist=1", "run.dir=few")
    assert jobs.run(2, *job, "train.shortlist=1", f"distributed.fsdp={fsdp}", "run.dir=two").codes == [0, 0]
    assert jobs.losses("two") == pytest.approx(jobs.losses("few"), rel=1e-3)
    assert jobs.losses("one") != pytest.approx(jobs.losses("few"), rel=1e-3)


@pytest.mark.parametrize("key", ["drafter=dflash", "drafter.train_head=true", "train.compile=true"])
def test_it_is_refused_where_it_cannot_apply(small_job, key):
    with pytest.raises(UserError, match=r"train\.shortlist needs"):
        draftsmith.distill(*small_job, "train.shortlist=8", key, "dry_run=true")
