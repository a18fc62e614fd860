"""Turns that share a history are read once, and teach exactly what they would as a document each."""

from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers
from torch.testing import assert_close
from transformers import PreTrainedTokenizerFast

from conf.schema import TrainConfig
from distill import Batch, Dialogue, Document, tally
from distill.data import PieceTokenizer
from distill.drafters import Corpus
from distill.drafters.block import DflashRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.mtp import MtpRecipe
from distill.run import ranks
from distill.runtime import Layer, UnrolledAttention
from distill.targets import Target
from tests import architectures, chats, jobs, tiny
from tests.train.dialogues import assert_same, turns_of
from train.data.features import TargetFeatures
from train.data.feed import Feed
from train.data.stored_corpus import CORPUS, KeptDocuments, keep_corpus

KEEPS = tiny.TEMPLATE.replace("{{ m.c", "{% if m.role == 'assistant' %}w3 {% endif %}{{ m.c")


def gradients(target, recipe, documents, drafter=None, **settings):
    corpus = Corpus(documents, TargetFeatures(target, recipe.feature_layers(target.pretrained)))
    trainer = tiny.trainer(target, recipe, tiny.corpus(target, recipe), batch_size=len(documents), **settings)
    trainer.feed.corpus = corpus
    trainer.loss.on_policy = settings.get("on_policy", 0)
    loss, counts = trainer.accumulate(0)
    return loss, counts, [p.grad for p in trainer.drafter.parameters() if p.grad is not None]


def test_a_dialogue_gives_the_loss_and_gradients_of_its_turns(target, recipe):
    turns = [turns_of(seed) for seed in (1, 2)]
    single = Document((1, 5), (6, 7, 8))
    settings = {"chunk": 16, "on_policy": 0.5}
    dialogues = [Dialogue.from_turns(turns[0]), single, Dialogue.from_turns(turns[1])]
    assert_same(
        gradients(target, recipe, dialogues, **settings),
        gradients(target, recipe, [*turns[0], single, *turns[1]], **settings),
    )


def test_the_batch_size_and_the_limit_on_anchors_count_by_the_turn(target):
    recipe = Eagle3Recipe()
    turns = [Document((1, n), (5,) * (200 if n == 9 else 3)) for n in (3, 4, 5, 9)]
    trainer = tiny.trainer(
        target,
        recipe,
        Corpus([Dialogue.from_turns(turns)] * 5, TargetFeatures(target, (0, 2, 3))),
        batch_size=8,
        max_anchors=4,
    )
    counts = [
        [len(set(span) & set(each.anchors)) for span in each.document.spans] for each in trainer.feed.step(0).samples
    ]
    assert counts == [[4, 2, 2, 2]] * 2


def test_so_it_does_on_a_hybrid_with_its_head(tmp_path):
    target = tiny.load_target(architectures.save(tmp_path, "qwen3_5_text"))
    turns = turns_of(3)
    assert_same(gradients(target, MtpRecipe(), [Dialogue.from_turns(turns)]), gradients(target, MtpRecipe(), turns))


@pytest.mark.parametrize("recipe", [Eagle3Recipe(), Eagle3Recipe(window=7), DflashRecipe(layers=2, depth=3, window=9)])
def test_a_long_document_in_parts_and_blocks_teaches_the_same(target, recipe, monkeypatch):
    documents = [Dialogue.from_turns(turns_of(4, 12))]
    whole = gradients(target, recipe, documents)
    for name, value in {"LONG": 8, "ROWS": 32, "QUERIES": 8}.items():
        monkeypatch.setattr(f"distill.runtime.unrolled.{name}", value)
    passes = []
    compute = TargetFeatures.stage
    monkeypatch.setattr(
        TargetFeatures, "stage", lambda reader, own: lambda: passes.append(own) or compute(reader, own)()
    )
    assert_same(gradients(target, recipe, documents, micro_batch_tokens=20, micro_batch_anchors=11), whole)
    assert passes.count(documents) == 1


def test_what_a_step_keeps_for_its_backward_pass_is_linear_in_the_length(target):
    def kept(length):
        draft = tiny.trainer(target, Eagle3Recipe(depth=2)).drafter
        sizes = {}
        batch = Batch.pack([Document((1, 5), (7,) * length)], torch.device("cpu"))
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x: sizes.update({x.data_ptr(): x.nbytes}) or x, lambda x: x
        ):
            states = draft.unroll(batch, torch.randn(len(batch.tokens), 96), 2).states
        assert states.requires_grad
        return sum(sizes.values())

    assert kept(7500) < 3.1 * kept(2500)


@pytest.mark.parametrize("window", [None, 5])
def test_flex_attention_sees_the_same_branches(window):
    batch = Batch.pack([Dialogue.from_turns(turns_of(seed)) for seed in (1, 2)], torch.device("cpu"))
    queries, *extras = torch.randn(3, 1, 2, 2 * len(batch.anchors), 16)
    keys, values = ([torch.randn(1, 2, len(batch.tokens), 16), extra] for extra in extras)
    sdpa, flex = (
        UnrolledAttention(batch, slots=2, extras=1, kernel=kernel, window=window)(Layer(0, None), queries, keys, values)
        for kernel in ("sdpa", "flex")
    )
    assert_close(sdpa, flex, atol=1e-5, rtol=0)


@given(
    st.lists(
        st.tuples(*[st.lists(st.integers(3, 4), min_size=n, max_size=7).map(tuple) for n in (1, 2)]),
        min_size=1,
        max_size=6,
    )
)
def test_any_turns_come_back_from_their_dialogue_and_from_the_stored_corpus(tmp_path_factory, pairs):
    turns = [Document(*pair) for pair in pairs]
    folder = tmp_path_factory.mktemp("corpus")
    dialogue = Dialogue.from_turns(turns)
    assert sorted(map(str, dialogue.turns())) == sorted(map(str, turns))
    batch = Batch.pack([dialogue], torch.device("cpu"))
    assert batch.anchors.diff().gt(0).all()
    taught = sorted(zip(*(x[batch.anchors].tolist() for x in (batch.positions, batch.labels)), strict=True))
    assert taught == sorted((a, turn.labels[a]) for turn in turns for a in turn.anchors)
    keep_corpus(folder, Corpus([turns[0], dialogue], None))
    kept = KeptDocuments(folder / CORPUS)
    assert list(kept) == [turns[0], dialogue]
    assert (kept.outline(1).spans, kept.outline(1).whole()) == (dialogue.spans, dialogue)
    assert kept.tally.replies == tally([turns[0], *turns]).replies


@given(
    st.lists(st.sampled_from(["a", "b ", " ", "\n", "<s>", "<s>x", "<l>", "<r>", "<n>", "<"]), max_size=12).map("".join)
)
def test_tokenising_in_pieces_gives_the_same_ids(text):
    words = ["?", "▁", "a", "b", "x", "<", "\n", "▁a", "▁b"]
    backend = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [("▁", "a"), ("▁", "b")], unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.add_special_tokens(["<s>", "<s>x", AddedToken("<l>", lstrip=True), AddedToken("<r>", rstrip=True)])
    backend.add_tokens(["<n>"])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend)
    assert list(PieceTokenizer(tokenizer)(text)) == tokenizer.encode(text, add_special_tokens=False)


def rows_of(form, turns):
    said = [[f"w{10 + n} w{10 + k % 50}" if k % 2 == 0 else "w5 w6 w7" for k in range(2 * turns)] for n in range(5)]
    if form == "questions":
        return [{"turns": own[::2]} for own in said]
    return [chats.said(*own[:end]) for end in (range(2, 2 * turns + 1, 2) if form == "log" else [None]) for own in said]


@pytest.mark.parametrize(
    ("form", "source", "template"),
    [
        ("log", "logged", KEEPS),
        ("chat", "logged", tiny.TEMPLATE),
        ("log", "target", KEEPS),
        ("questions", "target", KEEPS),
    ],
    ids=["log", "rewritten-history", "own-replies", "waiting-turns"],
)
def test_more_turns_cost_in_proportion_and_give_the_same_corpus(
    command, small_job, tmp_path, monkeypatch, form, source, template
):
    (tmp_path / "own.jinja").write_text(template)
    read = []
    forward = Target.forward
    monkeypatch.setattr(Target, "forward", lambda t, c, x, *a, **k: read.append(x.numel()) or forward(t, c, x, *a, **k))
    monkeypatch.setattr("eval.judges.LoopJudge.preview", lambda *_: None)
    monkeypatch.setattr("train.stages.training.build_trainer", mock.Mock(side_effect=KeyboardInterrupt))

    def prepared(name, turns, *more):
        read.clear()
        data = (
            f"data.path={tiny.write_rows(f'{name}.jsonl', rows_of(form, turns))}",
            "data.limit=null",
            "data.template=own.jinja",
        )
        own = f"replies.source={source}", "replies.max_new_tokens=5", f"cache.dir={name}-cache", f"run.dir={name}"
        with pytest.raises(SystemExit):
            command("distill", *small_job, *data, *own, *more)
        cached = sum(path.stat().st_size for path in tmp_path.glob(f"{name}-cache/**/*.safetensors"))
        return KeptDocuments(tmp_path / name / CORPUS), sum(read), cached

    few = prepared("few", 4)
    many = prepared("many", 40)
    apart = prepared("apart", 40, "train.share_prefixes=false")
    assert len(many[0]) == 3
    assert {turn for dialogue in many[0] for turn in dialogue.turns()} == set(apart[0])
    assert many[1] < 13 * few[1]
    assert many[2] < 13 * few[2]
    assert 5 * many[2] < apart[2]
    assert 5 * many[1] < apart[1] or source == "target"  # The writer finds the history that separate turns share.


def test_a_job_on_dialogues_resumes_to_the_same_weights(command, small_job):
    job = "distill", *small_job, f"data.path={tiny.write_rows('log.jsonl', rows_of('log', 3))}", "train.max_anchors=3"
    command(*job, "run.dir=whole")
    jobs.interrupt(command, 4, *job, "run.dir=parts")
    command(*job, "run.dir=parts")
    assert jobs.result("parts") == jobs.result("whole")


def plan_of(documents, **settings):
    config = TrainConfig(batch_size=len(documents), **settings)
    return Feed(Corpus(documents, None), config, 0, torch.device("cpu"), splits=True).step(0).plan


def test_a_dialogue_keeps_to_the_limit_on_anchors_and_is_cut_between_replies(target):
    documents = [Dialogue.from_turns(turns_of(4, 12))]
    settings = {"on_policy": 0.5}
    assert all(len(micro.samples[0].anchors) <= 9 for micro in plan_of(documents, micro_batch_anchors=9))
    whole = gradients(target, Eagle3Recipe(), documents, **settings)
    assert_same(gradients(target, Eagle3Recipe(), documents, micro_batch_anchors=9, **settings), whole)


def test_the_replies_of_one_dialogue_are_divided_among_the_replicas(monkeypatch):
    dialogue = Dialogue.from_turns(turns_of(4, 12))
    shares = []
    monkeypatch.setattr(ranks, "replicas", lambda: 4)
    for replica in range(4):
        monkeypatch.setattr(ranks, "replica", lambda replica=replica: replica)
        shares += [micro.samples[0].anchors for micro in plan_of([dialogue])]
    assert len(shares) == 4
    assert sorted(anchor for share in shares for anchor in share) == dialogue.anchors
