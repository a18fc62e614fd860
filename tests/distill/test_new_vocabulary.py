"""A warm start changes its vocabulary when it is asked to, or when the saved one misses much of the new replies."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from distill import Document, UserError
from distill.drafters import Corpus, Drafter, copy_draft, coverage, planned_traits
from distill.drafters.block.dspine import Dspine
from distill.drafters.eagle3 import Eagle3
from distill.drafters.vocab import carry_head
from distill.objectives.divergences import CrossEntropy
from tests import tiny

FAMILIES = "eagle3", "dflash", "dflash2", "dspark", "dspine", "lm"
OLD = range(3, 23)


def replies_of(target, recipe, tokens):
    documents = [Document((1, 5, 4), tuple(tokens)), Document((1, 4, 5), tuple(reversed(tokens)))]
    return Corpus(documents, tiny.corpus(target, recipe).features)


def saved_draft(target, family, folder):
    """Return a draft that has learnt the tokens `OLD`, and the recipe that starts from it."""
    recipe = replace(tiny.RECIPES[family], vocab_size=len(OLD))
    draft = tiny.trained(target, recipe, data=replies_of(target, recipe, OLD), max_steps=3, batch_size=2).drafter
    draft.save(folder)
    return draft, replace(recipe, init=str(folder))


def scores(draft, tokens):
    """Return the logits of some of the draft's tokens in a fixed state, with no token ruled out."""
    if sizes := getattr(getattr(draft, "layout", None), "sizes", None):
        draft = copy_draft(draft)
        draft.layout = replace(draft.layout, sizes=replace(sizes, **{sizes.top_k_name: len(draft.vocabulary)}))
    state = torch.linspace(-1, 1, 64 if isinstance(draft, Dspine) else 32)
    logits = draft.logits(state[None], torch.tensor([7]))[0]
    return logits[[draft.vocabulary.tolist().index(token) for token in tokens]]


@pytest.mark.parametrize("size", [16, 30, None])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_size_that_is_asked_for_holds_and_the_tokens_that_stay_keep_their_logits(target, tmp_path, family, size):
    first, recipe = saved_draft(target, family, tmp_path)
    recipe = replace(recipe, vocab_size=size, new_vocabulary=True)
    corpus = replies_of(target, recipe, [*range(15, 23), *range(40, 48)])
    trainer = tiny.trainer(target, recipe, corpus, objective=CrossEntropy(), batch_size=2)
    draft = trainer.drafter

    assert len(draft.vocabulary) == (size or 64)
    assert planned_traits(recipe, target.pretrained).reduced == bool(size)
    assert coverage(corpus.documents, draft.vocabulary) == 1
    staying = OLD[12:] if size == 16 else OLD
    assert_close(scores(draft, staying), scores(first, staying))
    # Not the loss, since a walk's rises at first, as more labels become candidates.
    first_step, *_, last_step = (trainer.step(step)["train/acceptance_1"] for step in range(6))
    assert last_step > first_step
    assert torch.equal(tiny.reloaded(draft, tmp_path / "second", target).vocabulary, draft.vocabulary)


@pytest.mark.parametrize(
    ("tokens", "setting", "changes"),
    [([*OLD, 50], None, False), (range(40, 50), None, True), (range(40, 50), False, False)],
)
def test_by_default_only_a_vocabulary_that_covers_badly_changes(target, tmp_path, tokens, setting, changes):
    _, recipe = saved_draft(target, "eagle3", tmp_path)
    recipe = replace(recipe, vocab_size=40, new_vocabulary=setting)
    vocabulary = recipe.build(target, replies_of(target, recipe, tokens)).vocabulary.tolist()
    assert len(vocabulary) == len(OLD)
    assert set(vocabulary) - set(OLD) == (set(tokens) if changes else set())


def test_added_rows_are_in_the_terms_of_a_trained_head():
    torch.manual_seed(0)
    target_head = torch.randn(200, 8)
    trained = target_head @ torch.randn(8, 8)
    old = torch.arange(100)
    new = torch.arange(50, 200)
    assert_close(carry_head(trained[old], old, new, target_head=target_head), trained[new], atol=0.05, rtol=0)


def test_a_family_that_cannot_change_its_vocabulary_refuses_only_when_asked(target, tmp_path, monkeypatch):
    _, recipe = saved_draft(target, "eagle3", tmp_path)
    monkeypatch.setattr(Eagle3, "change_vocabulary", Drafter.change_vocabulary)
    corpus = replies_of(target, recipe, range(40, 50))
    assert recipe.build(target, corpus).vocabulary.tolist() == list(OLD)
    with pytest.raises(UserError, match="cannot take another vocabulary"):
        replace(recipe, new_vocabulary=True).build(target, corpus)
