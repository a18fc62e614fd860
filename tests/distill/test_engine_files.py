"""The files that vLLM and SGLang need. tests/engines/test_loaders.py gives the same files to their own loaders."""

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from distill.drafters import load_draft, saved_traits
from distill.drafters.block import DsparkRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from tests import architectures, exports, tiny
from tests.distill.test_own_tables import distributions

TAPS = "eagle_aux_hidden_state_layer_ids"
NESTED = "transformer_layer_config"


@pytest.fixture(scope="module")
def deepseek(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepseek")
    return tiny.load_target(architectures.save(folder, "deepseek_v3", head=False, num_hidden_layers=6))


def test_a_full_vocabulary_has_its_size_and_no_maps(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, Eagle3Recipe())
    for folder in (saved, exports.export(saved, target.pretrained, "native")):
        assert not {"d2t", "t2d"} & load_file(folder / "model.safetensors").keys()
        assert tiny.read(folder / "config.json")["draft_vocab_size"] == target.vocab_size
        assert len(exports.card_commands("vllm", folder, target.pretrained)) == 1


def test_an_earlier_draft_with_maps_opens_and_is_exported_for_vllm(target, tmp_path):
    saved = exports.as_first_saved(exports.save(tmp_path / "draft", target, Eagle3Recipe()))
    assert len(load_draft(str(saved), target).vocabulary) == target.vocab_size
    export, serve = exports.card_commands("vllm", saved, target.pretrained)
    assert "format=native" in export
    assert '"model": "export/native"' in exports.value_of("--speculative-config", serve)
    assert len(exports.card_commands("sglang", saved, target.pretrained)) == 1
    assert "d2t" not in load_file(exports.export(saved, target.pretrained, "native") / "model.safetensors")


@pytest.mark.parametrize("taps", [[3, 4, 5], [2, 3, 5], [1, 3, 5], [0, 2, 4]])
def test_sglang_reads_the_trained_taps_of_a_deepseek(deepseek, tmp_path, taps):
    def served(folder):
        ids = tiny.read(folder / "config.json")["eagle_config"][TAPS]
        return sorted(layer + (ids[0] == 1) for layer in ids)

    saved = exports.save(tmp_path / "draft", deepseek, Eagle3Recipe(taps=taps, copy_heads=False))
    assert served(saved) == taps
    earlier = exports.as_first_saved(saved)
    assert len(exports.card_commands("sglang", earlier, deepseek.pretrained)) == (1 if served(earlier) == taps else 2)
    assert served(exports.export(earlier, deepseek.pretrained, "native")) == taps


def test_the_speculators_layout_tells_vllm_the_number_of_taps(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, tiny.VariantRecipe())
    config = tiny.read(exports.export(saved, target.pretrained, "speculators") / "config.json")
    assert config[NESTED]["num_aux_hidden_states"] == 4


def test_a_windowed_dspark_stays_two_way_in_the_speculators_layout(target, tmp_path):
    saved = exports.save(tmp_path / "draft", target, DsparkRecipe(layers=2, markov_rank=8, window=12))
    folder = exports.export(saved, target.pretrained, "speculators")
    assert tiny.read(folder / "config.json")[NESTED]["is_causal"] is False
    assert len(exports.card_commands("vllm", folder, target.pretrained)) == 1


@pytest.mark.parametrize(
    ("recipe", "commands"), [(exports.MixedDflash(layers=2), 2), (tiny.RECIPES["dspark-window"], 1)]
)
def test_vllm_gets_the_flat_layout_where_the_nested_one_cannot_mix_layers(target, tmp_path, recipe, commands):
    saved = exports.save(tmp_path / "draft", target, recipe)
    assert len(exports.card_commands("vllm", saved, target.pretrained)) == 1
    nested = exports.export(saved, target.pretrained, "speculators")
    assert len(exports.card_commands("vllm", nested, target.pretrained)) == commands


def test_a_dspark_for_gemma_4_is_exported_to_read_the_scaled_embeddings_that_sglang_gives_it(tmp_path):
    target = tiny.load_target(architectures.save(tmp_path / "target", "gemma4_text"))
    saved = exports.save(tmp_path / "draft", target, DsparkRecipe(layers=2, markov_rank=8))
    counts = [len(exports.card_commands(engine, saved, target.pretrained)) for engine in ("vllm", "sglang")]
    assert counts == [1, 2]

    exported = exports.export(saved, target.pretrained, "native")
    again = exports.export(exported, target.pretrained, "native")
    assert len(exports.card_commands("sglang", exported, target.pretrained)) == 1
    assert not any(saved_traits(str(exported), target.pretrained).ignored("sglang", target.pretrained, 3).values())
    warm = DsparkRecipe(init=str(exported)).for_engine("sglang", target.pretrained, corpus=None)
    assert "embed_tokens" not in warm.shared_tables
    expected = distributions(load_draft(str(saved), target), target)
    for folder in (exported, again):
        draft = load_draft(str(folder), target)
        assert_close(draft.embedding, target.embedding(torch.arange(target.vocab_size)))
        assert_close(distributions(draft, target), expected, atol=1e-4, rtol=1e-2)
