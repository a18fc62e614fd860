"""A new EAGLE-3 starts with heads that read the newest token and copy from the context."""

import random

import pytest
import torch

from distill import Batch, Document, UserError
from distill.drafters import Corpus
from distill.drafters.eagle3 import Eagle3Recipe
from tests import tiny
from train.data.features import TargetFeatures

TOKENS = 512
YARN = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 8.0, "original_max_position_embeddings": 256}
SHAPES = {
    "grouped": {"hidden_size": 192, "num_attention_heads": 6, "head_dim": 32},
    "wide heads": {"hidden_size": 128, "num_attention_heads": 4, "head_dim": 128},
    "two heads": {"hidden_size": 128, "num_attention_heads": 2, "head_dim": 64},
    "yarn": {"hidden_size": 192, "num_attention_heads": 6, "head_dim": 64, "rope_parameters": YARN},
}


def repeated(rng):
    """A reply that repeats a prompt of random tokens, so that only copying predicts it."""
    text = tuple(rng.sample(range(3, TOKENS), 12))
    return Document(text, text)


@torch.no_grad()
def copied_share(target, **settings):
    rng = random.Random(0)
    recipe = Eagle3Recipe(taps=[0, 1, 3], **settings)
    features = TargetFeatures(target, recipe.feature_layers(target.pretrained))
    torch.manual_seed(0)
    draft = recipe.build(target, Corpus([repeated(rng) for _ in range(60)], features))
    unseen = [repeated(rng) for _ in range(20)]
    batch = Batch.pack(unseen, torch.device("cpu"))
    states = draft.unroll(batch, features(unseen).taps, 1).states[:, 0]
    return (draft.logits(states, None).argmax(-1) == batch.labels[batch.anchors]).float().mean()


@pytest.mark.parametrize("shape", SHAPES)
def test_an_untrained_draft_copies_whatever_the_width_head_size_and_rope(tmp_path, shape):
    sizes = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e5}} | SHAPES[shape]
    target = tiny.load_target(tiny.save_model(tmp_path, tokens=TOKENS, **sizes))
    assert copied_share(target) > 0.7
    assert copied_share(target, copy_heads=False) < 0.05


@pytest.mark.parametrize("kv_heads", [2, 4])
def test_heads_that_share_their_keys_copy_too(tmp_path, kv_heads):
    sizes = {"hidden_size": 256, "num_attention_heads": 8, "head_dim": 64, "rope_parameters": YARN}
    target = tiny.load_target(tiny.save_model(tmp_path, tokens=TOKENS, **sizes))
    assert Eagle3Recipe(kv_heads=kv_heads).traits(target.pretrained).config.num_key_value_heads == kv_heads
    assert copied_share(target, kv_heads=kv_heads) > 0.7


def test_a_slimmer_layer_copies_too_and_a_warm_start_keeps_its_sizes(tmp_path):
    target = tiny.load_target(tiny.save_model(tmp_path / "target", tokens=TOKENS, **SHAPES["yarn"]))
    assert copied_share(target, heads=3, mlp_size=24) > 0.7
    recipe = Eagle3Recipe(heads=3, mlp_size=24)
    (tmp_path / "draft").mkdir()
    recipe.build(target, tiny.corpus(target, recipe)).save(tmp_path / "draft")
    warm = Eagle3Recipe(heads=7, mlp_size=8, init=str(tmp_path / "draft"))
    layer = warm.build(target, tiny.corpus(target, warm)).midlayer
    assert (layer.self_attn.o_proj.weight.shape, layer.mlp.up_proj.weight.shape) == ((192, 3 * 64), (24, 192))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"heads": 7}, "must divide the width"),
        ({"kv_heads": 3}, "must divide 4 heads"),
        ({"mlp_size": 0}, "drafter.mlp_size is 0"),
        ({"heads": 2, "init_layer": 0}, "Unset drafter.heads"),
    ],
)
def test_sizes_that_cannot_be_are_refused_before_weights_load(target, settings, cause):
    with pytest.raises(UserError, match=cause):
        Eagle3Recipe(**settings).feature_layers(target.pretrained)


@pytest.mark.parametrize("heads", [1, 4])
def test_one_short_document_is_enough_to_start(tmp_path, heads):
    target = tiny.load_target(tiny.save_model(tmp_path, num_attention_heads=heads, num_key_value_heads=1))
    recipe = Eagle3Recipe(vocab_size=2)
    draft = recipe.build(target, tiny.corpus(target, recipe, count=1, length=2))
    assert draft.config.num_key_value_heads == heads
    assert all(parameter.abs().max() < 1e3 for parameter in draft.parameters())


def test_a_copy_of_a_target_layer_keeps_its_heads(target):
    recipe = Eagle3Recipe(init_layer=1)
    assert recipe.build(target, tiny.corpus(target, recipe)).config.num_key_value_heads == 2
