"""A new block draft starts by reading the anchor and the newest row, by copying, and with the replies' bigrams."""

import random
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from distill import Batch, Document
from distill.drafters import Corpus
from distill.drafters.block import Dflash2Recipe, DflashRecipe, DsparkRecipe
from distill.targets import Features
from tests import tiny

TOKENS = 256
WIDTH = 384
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 8.0, "original_max_position_embeddings": 256}
SETTINGS = {"taps": [0, 1, 2], "depth": 3, "mask_token_id": 1}


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 6, "head_dim": 64, "rope_parameters": YARN}
    return tiny.load_target(tiny.save_model(tmp_path_factory.mktemp("wide"), tokens=TOKENS, **sizes))


def corpus_of(target, documents):
    """Each row's taps hold its token and the two before, as a trained target's do, and its final state its token."""

    def features(chosen):
        embedded = target.embedding(torch.tensor([token for each in chosen for token in each.tokens])).detach()
        return Features(torch.cat([embedded.roll(distance, 0) for distance in range(3)], 1), embedded)

    return Corpus(documents, features)


def repeating(count, seed):
    """Replies that repeat a prompt of random tokens, so that only copying predicts them."""
    rng = random.Random(seed)
    texts = (tuple(rng.sample(range(3, TOKENS), 12)) for _ in range(count))
    return [Document(text, text) for text in texts]


def built(target, recipe, documents):
    torch.manual_seed(0)
    return recipe.build(target, corpus_of(target, documents))


@torch.no_grad()
def states_of(draft, target, documents):
    batch = Batch.pack(documents, torch.device("cpu"))
    return draft.unroll(batch, corpus_of(target, documents).features(documents).taps, 3).states, batch


@torch.no_grad()
def hits_by_depth(draft, target, documents):
    states, batch = states_of(draft, target, documents)
    chain, valid = batch.chain(3)
    hits = draft.logits(states, batch.tokens[chain]).argmax(-1) == batch.labels[chain]
    return ((hits & valid).sum(0) / valid.sum(0)).tolist()


@pytest.mark.parametrize(
    ("recipe", "copied"),
    [
        (DsparkRecipe(layers=1, markov_rank=1, **SETTINGS), 1),
        (DsparkRecipe(layers=2, markov_rank=1, **SETTINGS), 2),
        (DsparkRecipe(layers=1, markov_rank=1, kv_heads=2, **SETTINGS), 1),
        (DflashRecipe(layers=2, **SETTINGS), 1),
        (Dflash2Recipe(layers=2, selector_rank=1, **SETTINGS), 2),
    ],
)
def test_an_untrained_draft_copies_a_token_for_each_layer_whose_queries_hold_the_anchor(wide, recipe, copied):
    hits = hits_by_depth(built(wide, recipe, repeating(80, seed=0)), wide, repeating(20, seed=1))
    assert hits[0] > 0.6
    assert min(hits[:copied]) > 0.4


def test_a_draft_without_copy_heads_does_not_copy_and_has_the_targets_key_value_heads(wide):
    draft = built(wide, DsparkRecipe(layers=1, copy_heads=False, **SETTINGS), repeating(80, seed=0))
    assert max(hits_by_depth(draft, wide, repeating(20, seed=1))) < 0.05
    assert draft.config.num_key_value_heads == 2


def test_every_mask_follows_the_anchor_and_the_newest_row_more_than_an_older_one(wide):
    draft = built(wide, DflashRecipe(layers=1, **SETTINGS), repeating(80, seed=0))

    def change_by(place):
        """Replace the token that lies so many places before the anchor, and return how far each slot turns."""
        texts = [[*range(10, 40)], [*range(10, 40)]]
        texts[1][-2 - place] = 100
        states, _ = states_of(draft, wide, [Document(tuple(text[:-2]), tuple(text[-2:])) for text in texts])
        return 1 - F.cosine_similarity(*states, dim=-1)

    assert (change_by(0) > 0.1).all()
    assert (change_by(1) > 0.05).all()
    assert (change_by(15) < 0.005).all()


def test_the_markov_head_starts_with_the_bigrams_that_replies_to_several_prompts_share(wide):
    shared = tuple(range(10, 20))
    private = tuple(range(30, 40))
    documents = [Document((prompt,), shared) for prompt in range(40, 48)] + [Document((5,), private)] * 8
    draft = built(wide, DsparkRecipe(layers=1, **SETTINGS), [*documents, *repeating(80, seed=0)])
    often, once = (draft.markov_bias(torch.tensor(text[:-1])).detach() for text in (shared, private))
    assert often.argmax(-1).tolist() == list(shared[1:])
    # Training would find those of a single prompt always right, and trust the table too much.
    assert once[range(9), private[1:]].mean() < often.amax(-1).mean() / 2


@pytest.mark.parametrize("name", ["dflash", "dflash2", "dspark"])
@pytest.mark.parametrize("heads", [1, 4])
def test_one_short_document_is_enough_to_start_a_block(target, name, heads):
    recipe = replace(tiny.RECIPES[name], heads=heads)
    draft = recipe.build(target, tiny.corpus(target, recipe, count=1, length=2))
    assert all(parameter.abs().max() < 1e3 for parameter in draft.parameters())


def test_a_resuming_recipe_gives_the_same_shapes_and_fits_nothing(target):
    recipe = tiny.RECIPES["dspark"]
    new, resuming = (each.build(target, tiny.corpus(target, recipe)) for each in (recipe, recipe.for_resuming()))
    assert [each.shape for each in new.parameters()] == [each.shape for each in resuming.parameters()]
    assert [bool((each.layers[0].self_attn.q_norm.weight == 1).all()) for each in (new, resuming)] == [False, True]
