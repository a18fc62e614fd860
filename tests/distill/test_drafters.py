"""The contract of every family. A faulty drafter still gives the right text, so these compare logits."""

import itertools

import pytest
import torch
from torch.testing import assert_close

from distill.batch import Batch, Document
from distill.drafters import base, eagle3
from distill.drafters.lookup import Lookup
from distill.drafters.proposal import Shape
from distill.sampling import Sampler, Sampling
from eval.decode import decode
from tests import tiny

DEPTH = 3


class Forced:
    """A sampler that follows given tokens and records the logits that it was shown."""

    def __init__(self, drafter, tokens):
        self.indices = [drafter.vocabulary.tolist().index(token) for token in tokens]
        self.seen = []

    def pick(self, logits):
        self.seen.append(logits[0])
        return torch.tensor([self.indices[len(self.seen) - 1]]), None


@torch.no_grad()
def unroll_logits(drafter, documents, features, anchors=None):
    batch = Batch.pack(documents, torch.device("cpu"), anchors)
    unroll = drafter.unroll(batch, features, DEPTH)
    return drafter.logits(unroll.states, batch.tokens[batch.chain(DEPTH)[0]])


def random_document(drafter, seed, length=20):
    choice = torch.randint(len(drafter.vocabulary), (length,), generator=torch.Generator().manual_seed(seed))
    return Document(tiny.prompts(1, seed=seed)[0], tuple(drafter.vocabulary[choice].tolist()))


def test_unroll_logits_equal_decoding_logits(target, recipe, tmp_path):
    trainer = tiny.trained(target, recipe)
    for decoder in (trainer.drafter, tiny.reloaded(trainer.drafter, tmp_path, target)):
        check_decoding_follows_unroll(trainer, decoder)


def check_decoding_follows_unroll(trainer, decoder):
    """After zero, partial and full acceptance, and after a round with no proposal."""
    drafter = trainer.drafter
    document = random_document(trainer.drafter, 1, 24)
    taps = trainer.corpus.features([document]).taps
    tokens = document.prompt + document.reply
    first = len(document.prompt)
    expected = unroll_logits(drafter, [document], taps)

    anchor = first
    drafting = decoder.start(tokens[: first + 1], taps[:first])
    for accepted in (0, 1, DEPTH, None, 2, 0, DEPTH, 0):
        if accepted is not None:
            future = list(tokens[anchor + 1 : anchor + 1 + DEPTH])
            wrong = next(token for token in drafter.vocabulary.tolist() if token not in future)
            sampler = Forced(drafter, future[:accepted] + [wrong] * (DEPTH - accepted))
            drafting.propose(Shape(DEPTH), sampler)
            known = min(DEPTH, accepted + 1)
            assert_close(torch.stack(sampler.seen)[:known], expected[anchor - first, :known], atol=2e-4, rtol=1e-4)
        emitted = (accepted or 0) + 1
        drafting.commit(tokens[anchor + 1 : anchor + 1 + emitted], taps[anchor : anchor + emitted])
        anchor += emitted


def test_neither_the_future_nor_a_packed_neighbour_moves_a_prediction(target, recipe):
    trainer = tiny.trained(target, recipe)
    drafter = trainer.drafter
    features = trainer.corpus.features
    document = random_document(drafter, 1)
    other = random_document(drafter, 2)
    cut = 6
    alone = unroll_logits(drafter, [document], features([document]).taps)

    packed = unroll_logits(drafter, [other, document, other], features([other, document, other]).taps)
    assert_close(packed[len(other.anchors) :][: len(alone)], alone, atol=1e-4, rtol=1e-4)

    for depth in range(DEPTH):
        changed = Document(document.prompt, document.reply[: cut + depth + 1] + other.reply[cut + depth + 1 :])
        taps = features([document]).taps.clone()
        taps[len(document.prompt) + cut :].normal_()  # From the anchor on, decoding has no features yet.
        logits = unroll_logits(drafter, [changed], taps)
        assert_close(logits[cut, : depth + 1], alone[cut, : depth + 1], atol=1e-4, rtol=1e-4)
        assert not torch.allclose(logits[cut + depth + 1], alone[cut + depth + 1], atol=1e-2)


def test_some_anchors_in_small_blocks_predict_as_all_anchors_do(target, recipe, monkeypatch):
    trainer = tiny.trained(target, recipe)
    documents = [random_document(trainer.drafter, seed) for seed in (1, 2)]
    taps = trainer.corpus.features(documents).taps
    picks = [0, 3, 4, 9, 18]
    whole = unroll_logits(trainer.drafter, documents, taps)
    monkeypatch.setattr("distill.runtime.unrolled.QUERIES", 2 if isinstance(trainer.drafter, eagle3.Eagle3) else 8)
    some = unroll_logits(trainer.drafter, documents, taps, [[d.anchors[i] for i in picks] for d in documents])
    assert_close(some, whole[picks + [19 + i for i in picks]], atol=1e-4, rtol=1e-4)


def test_a_reloaded_draft_proposes_what_the_trained_module_did(target, recipe, tmp_path):
    drafter = tiny.trained(target, recipe, max_steps=30).drafter
    drafts = drafter, tiny.reloaded(drafter, tmp_path, target)
    for prompt, sampling in itertools.product(tiny.prompts(2), (tiny.GREEDY, Sampling(0.8, top_k=10))):
        before, after = (decode(target, prompt, 14, Sampler(sampling), draft, Shape(DEPTH)) for draft in drafts)
        assert (before.output_ids, before.rounds) == (after.output_ids, after.rounds)
        assert max(before.rounds) > 1


def test_a_draft_that_memorised_the_replies_has_them_accepted(target, recipe, tmp_path):
    data = tiny.corpus(target, recipe, count=2, length=13)
    drafter = tiny.trained(
        target, recipe, data=data, max_steps=60, batch_size=2, greedy_temperature=0.02, lr=3e-2
    ).drafter
    draft = tiny.reloaded(drafter, tmp_path, target)
    for document in data.documents:
        assert len(decode(target, document.prompt, 13, Sampler(tiny.GREEDY), draft, Shape(DEPTH)).rounds) <= 4


def test_lookup_proposes_what_followed_the_longest_match():
    sampler = Sampler(tiny.GREEDY)
    nothing = torch.zeros(0)
    drafting = Lookup().start([7, 8, 9, 10, 11, 5, 8, 6, 7, 8], nothing)
    assert drafting.propose(Shape(3), sampler).tokens.tolist() == [9, 10, 11]
    drafting.commit([20], nothing)
    assert drafting.propose(Shape(3), sampler).tokens.tolist() == []
    drafting.commit([8], nothing)
    assert drafting.propose(Shape(3), sampler).tokens.tolist() == [20, 8]


@pytest.mark.parametrize("saved", [False, True], ids=["in-memory", "reloaded"])
def test_each_branch_of_a_tree_gets_the_logits_of_its_own_chain(target, recipe, tmp_path, monkeypatch, saved):
    trainer = tiny.trained(target, recipe, max_steps=2)
    prompt = tiny.prompts(1)[0]
    seen = {}
    tree = base.tree
    drafter = tiny.reloaded(trainer.drafter, tmp_path, target) if saved else trainer.drafter

    def recording(root, shape, sampler, vocabulary, logits_at):
        branches = [()]

        def read(level):
            nonlocal branches
            if level.depth:
                branches = [(*branches[row], int(t)) for row, t in zip(level.parents, level.tokens, strict=True)]
            logits = logits_at(level)
            seen.update(zip(branches, logits, strict=True))
            return logits

        return tree(root, shape, sampler, vocabulary=vocabulary, logits_at=read)

    monkeypatch.setattr(base, "tree", recording)
    taps = trainer.corpus.features([Document(prompt, (7,))]).taps
    drafter.start([*prompt, 7], taps).propose(Shape(DEPTH, nodes=120), Sampler(tiny.GREEDY))
    deepest = [branch for branch in seen if len(branch) == DEPTH - 1]
    assert len({branch[0] for branch in deepest}) > 1
    for branch in deepest[:2] + deepest[-2:]:
        sampler = Forced(drafter, [*branch, branch[0]])
        drafter.start([*prompt, 7], taps).propose(Shape(DEPTH), sampler)
        assert_close(seen[branch], sampler.seen[-1], atol=2e-4, rtol=1e-4)
