"""A prefix that requests share is read, stored and trained on once, and teaches what it would in each document."""

import random
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import draftsmith
from conf.schema import FeaturesConfig, TrainConfig
from distill import Dialogue, Document
from distill.bundles import Bundle
from distill.drafters import Corpus
from distill.prefixes import find_prefixes
from distill.targets import ReplyWriter
from eval.likelihood import Scorer
from tests import tiny
from tests.train.dialogues import assert_same, turns_of
from train.data.features import TargetFeatures
from train.data.feed import Feed
from train.data.replies import ReplyCache

TAPS = (1, 2)


def text(seed, length):
    return tuple(random.Random(seed).choices(range(3, 64), k=length))


SYSTEM = (1, *text("system", 139))
OTHER = (1, *text("other", 149))
MANUAL = (*SYSTEM, 60, *text("manual", 39))


def requests():
    """Two system prompts, a document that some add to one of them, and a request with neither."""
    starts = [SYSTEM, OTHER, MANUAL] * 3
    return [*((*start, 3 + number, *text(number, 4)) for number, start in enumerate(starts)), (1, 2, 4)]


def test_prefixes_may_be_several_and_nested_and_chance_adds_nothing_to_them():
    prompts = requests()
    assert find_prefixes(prompts) == [(140,), (150,), (140, 180)] * 3 + [()]
    alike = [(*SYSTEM, 5, 6, 7, end, 9) for end in (10, 11)]
    assert find_prefixes([*alike, prompts[0]]) == [(140,)] * 3


def test_a_prefix_needs_two_conversations_and_never_holds_a_whole_prompt():
    turns = [SYSTEM, (*SYSTEM, 5, 6)]
    assert find_prefixes(turns, owners="aa") == [(), ()]
    assert find_prefixes(turns, owners="ab") == [(139,), (139,)]


def behind(prefix, documents):
    return [Document(prefix + each.prompt, each.reply) for each in documents]


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 5), st.integers(0, 9)), min_size=1, max_size=4))
def test_each_anchor_of_a_bundle_sees_what_it_sees_in_its_own_document(shapes):
    def sight(document, anchor):
        row = 0
        for fork, length in document.segments:
            if anchor < row + length:
                assert anchor > row
                places = [*range(fork), *range(row, anchor + 1)]
                return [(document.tokens[place], document.labels[place]) for place in places]
            row += length
        return None

    members = [Dialogue.from_turns(behind(SYSTEM[:size], turns_of(seed, turns)[1:])) for seed, turns, size in shapes]
    bundle = Bundle.join(members)
    assert [sight(bundle, anchor) for anchor in bundle.anchors] == [
        sight(member, anchor) for member in members for anchor in member.anchors
    ]


def cached(target, taps, folder, documents):
    features = TargetFeatures(target, taps)
    features.choose_storage(FeaturesConfig(mode="cache"), folder, documents)
    features.complete(documents)
    return features


@pytest.mark.parametrize("name", ["eagle3", "eagle3-variants", "dflash", "dspark-window"])
def test_a_step_reads_each_prefix_once_and_has_the_gradients_of_the_whole_documents(target, tmp_path, name):
    recipe = tiny.RECIPES[name]
    documents = [Document(prompt, text(prompt[-1], 6)) for prompt in requests()]
    documents.append(Dialogue.from_turns(behind(OTHER, turns_of(1)[1:])))
    features = cached(target, recipe.feature_layers(target.pretrained), tmp_path, documents)

    def step(bundles):
        trainer = tiny.trainer(target, recipe, tiny.corpus(target, recipe), batch_size=11, max_anchors=4, chunk=16)
        trainer.feed = Feed(
            Corpus(documents, features), trainer.config, 0, target.runtime.device, splits=True, bundles=bundles
        )
        loss, counts = trainer.accumulate(0)
        rows = sum(sample.document.length for micro in trainer.feed.step(0).plan for sample in micro.samples)
        return rows, (loss, counts, [each.grad for each in trainer.drafter.parameters() if each.grad is not None])

    (few, shared), (many, whole) = step(True), step(False)
    assert few < 0.45 * many
    assert_same(shared, whole)


def test_the_check_of_outputs_reads_each_prefix_once(target, monkeypatch):
    documents = [Document(prompt, text(size, size)) for prompt in requests() for size in (0, 1, 5)]
    features = TargetFeatures(target, ())
    expected = {each: features([each]).final[len(each.prompt) - 1 :] for each in documents}
    read = tokens_read(target, monkeypatch)

    states = dict(Scorer(target, features).reply_states(documents))

    assert sum(read) < 0.3 * sum(each.length for each in documents)
    assert_close(states, expected, atol=0.03, rtol=0.02)


def tokens_read(target, monkeypatch):
    read = []
    forward = target.decoder.forward
    monkeypatch.setattr(target.decoder, "forward", lambda x, **keys: read.append(x.numel()) or forward(x, **keys))
    return read


@pytest.mark.parametrize("general", [False, True])
def test_logged_replies_features_are_computed_and_stored_once_for_each_prefix(model, tmp_path, monkeypatch, general):
    target = tiny.load_target(model, general=general)
    documents = [Document(prompt, text(prompt[-1], 6)) for prompt in requests()]
    documents.append(Dialogue.from_turns(behind(OTHER, turns_of(1)[1:])))
    online = TargetFeatures(target, TAPS)
    expected = online(documents)
    read = tokens_read(target, monkeypatch)

    features = cached(target, TAPS, tmp_path, documents)

    whole = sum(each.length for each in documents)
    assert sum(read) < 0.3 * whole
    assert features.store.size < 0.4 * whole * 3 * 32 * 2
    read.clear()
    assert_close(cached(target, TAPS, tmp_path, documents)(documents), expected, atol=0.03, rtol=0.02)
    assert not read
    bundle = Bundle.join(documents)
    assert_close(features([bundle]), online([bundle]), atol=0.03, rtol=0.02)


@pytest.mark.parametrize(("kernels", "page"), [("auto", 0), ("stock", 8)])
def test_written_replies_read_each_prefix_once_and_are_the_same(model, tmp_path, monkeypatch, kernels, page):
    target = tiny.load_target(model, kernels)
    writer = ReplyWriter(target, tiny.GREEDY, 4, taps=TAPS, batch_size=4, page=page)
    alone = [next(replace(writer, batch_size=1).write([prompt]))[0] for prompt in requests()]
    expected = TargetFeatures(target, TAPS)(alone)
    features = cached(target, TAPS, tmp_path, [])
    read = tokens_read(target, monkeypatch)

    assert ReplyCache(tmp_path, writer).fill(requests(), writer, features.store) == alone

    assert sum(read) <= len(MANUAL) + len(OTHER) + 10 * len(alone)
    assert features.store.size < 0.4 * sum(each.length for each in alone) * 3 * 32 * 2
    read.clear()
    assert_close(features(alone), expected, atol=0.03, rtol=0.02)
    assert not read


def test_a_lost_prefix_is_computed_again(target, tmp_path, monkeypatch):
    documents = [Document(prompt, (5, 6, 7)) for prompt in requests()]
    cached(target, TAPS, tmp_path, documents[:2] + documents[3:5])
    (first,) = tmp_path.rglob("*.safetensors")
    expected = cached(target, TAPS, tmp_path, documents)(documents)
    first.unlink()
    features = cached(target, TAPS, tmp_path, documents)
    read = tokens_read(target, monkeypatch)
    assert_close(features(documents), expected, atol=0.03, rtol=0.02)
    assert not read


def test_bundles_keep_to_the_limits_of_a_micro_batch_and_shrink_with_them(target):
    documents = [Document((*SYSTEM, number, 4), (5,) * 201) for number in range(3, 11)]
    corpus = Corpus(documents, TargetFeatures(target, ()))
    config = TrainConfig(batch_size=8, micro_batch_tokens=2048, micro_batch_anchors=800)
    feed = Feed(corpus, config, 0, target.runtime.device, splits=True, bundles=True)

    def members():
        return [len(sample.document.spans) for micro in feed.step(0).plan for sample in micro.samples]

    assert members() == [4, 4]
    assert feed.shrink(0)
    assert members() == [2] * 4


def test_a_job_shares_its_system_prompt_and_gives_the_cold_speedup_too(command, small_job, capsys):
    rows = [{"prompt_ids": [*SYSTEM, *prompt[3:]]} for prompt in tiny.prompts(40)]
    job = *small_job, f"data.path={tiny.write_rows(Path('log.jsonl'), rows)}", "replies.per_prompt=1"

    warm = draftsmith.distill(*job, "run.dir=warm", "features.max_gb=0.0002")
    assert "With nothing cached, the speedup is" in capsys.readouterr().out
    cold = draftsmith.distill(*job, "run.dir=cold", "train.share_prefixes=false", "eval.prefix_cache=false")

    assert 0.9 < warm["prefix_share"] < 1
    assert cold["cold_speedup"] is None
    assert warm["cold_speedup"]["value"] == pytest.approx(cold["speedup"]["value"], rel=0.05)
    assert warm["baseline"]["seconds"]["prefill"] < 0.3 * cold["baseline"]["seconds"]["prefill"]
    assert warm["identical_outputs"] == 3
    losses = ([row.get("train/loss", 0) for row in tiny.read(f"{run}/metrics.jsonl")] for run in ("warm", "cold"))
    assert next(losses) == pytest.approx(next(losses), rel=1e-3)
    assert draftsmith.evaluate("draft=warm", "run.dir=again")["prefix_share"] == warm["prefix_share"]
    assert len(list(Path("runs/cache/features-v1").rglob("*.safetensors"))) == 1
