"""The files that vLLM and SGLang need. tests/engines/test_loaders.py gives the same files to their own loaders."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from distill.drafters import load_draft, saved_traits
from distill.drafters.block import DsparkRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines import engines
from tests import architectures, exports, tiny
from tests.distill.test_own_tables import distributions

TAPS = "eagle_aux_hidden_state_layer_ids"
NESTED = "transformer_layer_config"


def needs_export(engine, folder, target):
    return exports.instructions(engine, folder, target.pretrained).export == "native"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return tiny.load_target(architectures.save(folder, "deepseek_v3", head=False, num_hidden_layers=6))


def test_a_full_vocabulary_has_its_size_and_no_maps(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, Eagle3Recipe())
    for folder in (saved, exports.export(saved, target.pretrained, "native")):
        assert not {"d2t", "t2d"} & load_file(folder / "model.safetensors").keys()
        assert tiny.read(folder / "config.json")["draft_vocab_size"] == target.vocab_size
        assert not needs_export("vllm", folder, target)


def test_an_earlier_draft_with_maps_opens_and_is_exported_for_vllm(target, tmp_path):
    saved = exports.as_first_saved(exports.save(tmp_path / "draft", target, Eagle3Recipe()))
    assert len(load_draft(str(saved), target).vocabulary) == target.vocab_size
    assert needs_export("vllm", saved, target)
    assert '"model": "export/native"' in exports.instructions("vllm", saved, target.pretrained).text
    assert not needs_export("sglang", saved, target)
    assert "d2t" not in load_file(exports.export(saved, target.pretrained, "native") / "model.safetensors")


@pytest.mark.parametrize("taps", [[3, 4, 5], [2, 3, 5], [1, 3, 5], [0, 2, 4]])
def test_sglang_reads_the_trained_taps_of_a_deepseek(deepseek, tmp_path, taps):
    def served(folder):
        ids = tiny.read(folder / "config.json")["eagle_config"][TAPS]
        return sorted(layer + (ids[0] == 1) for layer in ids)

    saved = exports.save(tmp_path / "draft", deepseek, Eagle3Recipe(taps=taps, copy_heads=False))
    assert served(saved) == taps
    earlier = exports.as_first_saved(saved)
    assert needs_export("sglang", earlier, deepseek) == (served(earlier) != taps)
    assert served(exports.export(earlier, deepseek.pretrained, "native")) == taps


def test_the_speculators_layout_tells_vllm_the_number_of_taps(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, tiny.VariantRecipe())
    config = tiny.read(exports.export(saved, target.pretrained, "speculators") / "config.json")
    assert config[NESTED]["num_aux_hidden_states"] == 4


def test_a_windowed_dspark_stays_two_way_in_the_speculators_layout(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, DsparkRecipe(layers=2, markov_rank=8, window=12))
    folder = exports.export(saved, target.pretrained, "speculators")
    assert tiny.read(folder / "config.json")[NESTED]["is_causal"] is False
    assert not needs_export("vllm", folder, target)


@pytest.mark.parametrize(
    ("recipe", "is_misread"), [(exports.MixedDflash(layers=2), True), (tiny.RECIPES["dspark-window"], False)]
)
def test_vllm_gets_the_flat_layout_where_the_nested_one_cannot_mix_layers(target, tmp_path, recipe, is_misread):
    saved = exports.save(tmp_path / "draft", target, recipe)
    assert not needs_export("vllm", saved, target)
    nested = exports.export(saved, target.pretrained, "speculators")
    assert needs_export("vllm", nested, target) == is_misread


def test_a_dspark_for_gemma_4_is_exported_to_read_the_scaled_embeddings_that_sglang_gives_it(tmp_path):
    target = tiny.load_target(architectures.save(tmp_path / "target", "gemma4_text"))
    saved = exports.save(tmp_path / "draft", target, DsparkRecipe(layers=2, markov_rank=8))
    assert not needs_export("vllm", saved, target)
    assert needs_export("sglang", saved, target)

    exported = exports.export(saved, target.pretrained, "native")
    again = exports.export(exported, target.pretrained, "native")
    assert not needs_export("sglang", exported, target)
    sglang = engines()["sglang"]
    assert sglang.limits(saved_traits(str(exported), target.pretrained), target.pretrained, 3).ignored == []
    warm = sglang.adapt(DsparkRecipe(init=str(exported)), target.pretrained, corpus=None)
    assert "embed_tokens" not in warm.shared_tables
    expected = distributions(load_draft(str(saved), target), target)
    for folder in (exported, again):
        draft = load_draft(str(folder), target)
        assert_close(draft.embedding, target.embedding(torch.arange(target.vocab_size)))
        assert_close(distributions(draft, target), expected, atol=1e-4, rtol=1e-2)
