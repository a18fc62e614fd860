from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from distill import write_json
from distill.drafters import TappedRecipe
from distill.drafters.eagle3 import Eagle3, Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.loading import locate
from distill.drafters.tables import ORIGIN_FILE
from distill.errors import UserError
from tests import tiny


def saved(drafter, folder):
    folder.mkdir()
    drafter.save(folder)
    return load_file(folder / "model.safetensors")


@pytest.fixture(scope="module")
def retrained(tmp_path_factory):
    return tiny.load_target(tiny.save_model(tmp_path_factory.mktemp("retrained"), seed=1))


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_warm_start_begins_as_the_saved_draft_and_learns_a_new_target(target, retrained, recipe, tmp_path, lora_rank):
    recipe = tiny.smooth(recipe)
    unusual = replace(recipe, taps=[1, 2, 3]) if isinstance(recipe, TappedRecipe) else recipe
    first = tiny.trained(target, unusual).drafter
    before = saved(first, tmp_path / "first")
    write_json(tmp_path / "first" / ORIGIN_FILE, {"fingerprint": target.pretrained.fingerprint})
    again = replace(recipe, init=str(tmp_path / "first"), vocab_size=10, new_vocabulary=False, lora_rank=lora_rank)

    drafter = tiny.trainer(target, again).drafter
    assert_close(saved(drafter, tmp_path / "same"), before)
    assert drafter.feature_layers == first.feature_layers
    assert torch.equal(drafter.vocabulary, first.vocabulary)

    steps = 15 if lora_rank else 8
    trainer = tiny.trainer(retrained, again, max_steps=steps, batch_size=6)
    losses = [trainer.step(step)["train/loss"] for step in range(steps)]
    after = saved(trainer.drafter, tmp_path / "second")
    assert losses[-1] < 0.95 * losses[0]
    assert after.keys() == before.keys()
    assert all(torch.equal(after[name], before[name]) == bool(lora_rank) for name in after if "layernorm" in name)


@pytest.mark.parametrize("architecture", ["LlamaForCausalLMEagle3", "LlamaForCausalLM"])
def test_a_draft_of_another_family_is_refused_even_if_it_is_named_like_a_language_model(target, tmp_path, architecture):
    saved(tiny.trainer(target, Eagle3Recipe()).drafter, tmp_path / "eagle3")
    path = tmp_path / "eagle3/config.json"
    write_json(path, tiny.read(path) | {"architectures": [architecture]})
    assert locate(str(tmp_path / "eagle3"))[0] is Eagle3
    with pytest.raises(UserError, match="not of the chosen family"):
        LmRecipe(init=str(tmp_path / "eagle3")).feature_layers(target.pretrained)


def test_lora_on_random_weights_is_refused():
    with pytest.raises(UserError, match=r"Set drafter\.init"):
        Eagle3Recipe(lora_rank=4)


@pytest.mark.parametrize(("name", "layer"), [("eagle3", "midlayer"), ("dflash", "layers.0")])
def test_a_new_draft_can_start_from_the_targets_layers(target, model, name, layer):
    weights = tiny.trainer(target, replace(tiny.RECIPES[name], init_layer=2)).drafter.state_dict()
    donor = load_file(model / "model.safetensors")
    for part in ("mlp.down_proj", "self_attn.k_proj", "post_attention_layernorm"):
        expected = donor[f"model.layers.2.{part}.weight"]
        assert torch.equal(weights[f"{layer}.{part}.weight"][..., -expected.shape[-1] :], expected)
    with pytest.raises(UserError, match="init_layer is 4"):
        replace(tiny.RECIPES[name], init_layer=4).feature_layers(target.pretrained)


def test_a_recipe_names_the_settings_that_need_the_targets_layers(target, model):
    recipes = Eagle3Recipe(), Eagle3Recipe(init_layer=0), LmRecipe(), LmRecipe(model=str(model))
    found = [recipe.keys_needing_layers(target.pretrained) for recipe in recipes]
    assert found == [[], ["drafter.init_layer"], ["drafter.model=null"], []]
