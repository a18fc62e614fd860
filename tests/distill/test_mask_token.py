"""A block drafter's mask token needs an embedding, which a target's reserved tokens may lack."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from distill import Sampler, Sampling, UserError
from distill.drafters import Shape
from distill.drafters.block import DflashRecipe
from tests import tiny

RECIPE = DflashRecipe(layers=1, depth=3)


@pytest.fixture(scope="module", params=[0, 1e-4])
def reserving(request, tmp_path_factory):
    """A target whose tokens from 60 on are special and were never trained."""
    folder = tiny.save_model(tmp_path_factory.mktemp("reserving"), tokens=60, vocab_size=64)
    weights = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    weights["model.embed_tokens.weight"][60:] *= request.param
    weights["lm_head.weight"][60:] = 0
    save_file(weights, folder / "model.safetensors")
    target = tiny.load_target(folder)
    target.pretrained.tokenizer.add_special_tokens({"additional_special_tokens": [f"<spare_{n}>" for n in range(4)]})
    return target


def built(target, recipe):
    return tiny.trainer(target, recipe, tiny.corpus(target, recipe, count=2)).drafter


def test_the_default_mask_lets_the_slots_differ(reserving):
    draft = built(reserving, RECIPE)
    assert draft.layout.mask_token < 60
    taps = reserving.prefill(reserving.new_cache(), [1, 5, 4], draft.feature_layers).taps[0]
    slots = draft.start([1, 5, 4, 9], taps).propose(Shape(3), Sampler(Sampling(1.0))).probabilities
    assert (slots[1] - slots[2]).abs().max() > 1e-5


def test_an_empty_row_is_refused_as_the_mask(reserving):
    with pytest.raises(UserError, match=r"mask_token_id is 62, whose embedding .* is near zero"):
        built(reserving, replace(RECIPE, mask_token_id=62))


def test_a_run_from_before_the_rule_keeps_its_mask(reserving):
    earlier = DflashRecipe.__dataclass_fields__["min_mask_norm"].metadata["absent"]
    assert built(reserving, replace(RECIPE, min_mask_norm=earlier)).layout.mask_token == 63
