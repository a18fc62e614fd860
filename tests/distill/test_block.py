"""What DFlash and DSpark have beyond the contract in test_drafters.py."""

import json

import pytest
import torch
from safetensors.torch import load_file

from distill.batch import Batch
from distill.drafters.block import Block, DflashRecipe, DsparkRecipe
from distill.drafters.loading import load_draft
from distill.drafters.proposal import Shape
from distill.errors import UserError
from distill.runtime.attention import sliding_window
from distill.sampling import Sampler
from distill.targets import Pretrained
from eval.decode import decode
from tests import tiny


def written(target, recipe, folder, **settings):
    trainer = tiny.trained(target, recipe, **{"max_steps": 1} | settings)
    trainer.drafter.save(folder)
    return trainer, json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def test_dflash_is_saved_in_the_engines_layout(target, tmp_path):
    _, config, tensors = written(target, DflashRecipe(layers=2, taps=[1, 3], mask_token_id=9), tmp_path)
    assert (config["architectures"], config["model_type"]) == (["DFlashDraftModel"], "qwen3")
    assert config["dflash_config"] == {"mask_token_id": 9, "target_layer_ids": [0, 2]}
    assert (config["block_size"], config["num_target_layers"], config["layer_types"]) == (8, 4, ["full_attention"] * 2)
    assert {name for name in tensors if not name.startswith("layers.")} == {
        "fc.weight",
        "hidden_norm.weight",
        "norm.weight",
    }


def test_dspark_is_saved_in_the_engines_layout(target, tmp_path):
    _, config, tensors = written(target, DsparkRecipe(layers=1, markov_rank=8, vocab_size=40), tmp_path)
    expected = {
        "architectures": ["Qwen3DSparkModel"],
        "block_size": 7,
        "sample_from_anchor": True,
        "draft_vocab_size": 40,
    }
    assert {key: config[key] for key in expected} == expected
    shapes = {
        "markov_head.markov_w1.weight": (64, 8),
        "markov_head.markov_w2.weight": (40, 8),
        "confidence_head.proj.weight": (1, 40),
        "confidence_head.proj.bias": (1,),
        "lm_head.weight": (40, 32),
    }
    assert {name: tensors[name].shape for name in shapes} == shapes


def test_confidence_learns_acceptance_and_shortens_proposals(target, tmp_path):
    trainer, _, _ = written(target, tiny.RECIPES["dspark"], tmp_path, max_steps=60)
    documents = trainer.corpus.documents
    batch = Batch.pack(documents, torch.device("cpu"))
    drafter = trainer.drafter
    unroll = drafter.unroll(batch, trainer.corpus.features(documents).taps, 3)
    chain, valid = batch.chain(3)
    hits = drafter.vocabulary[drafter.logits(unroll.states, batch.tokens[chain]).argmax(-1)] == batch.labels[chain]
    assert unroll.confidence[valid & hits].sigmoid().mean() > unroll.confidence[valid & ~hits].sigmoid().mean() + 0.1

    draft = load_draft(str(tmp_path), target)
    prompt = documents[0].prompt
    whole, cut = (decode(target, prompt, 40, Sampler(tiny.GREEDY), draft, Shape(3, least)) for least in (0, 0.5))
    assert cut.output_ids == whole.output_ids
    assert set(whole.proposed[:-3]) == {3}
    assert min(cut.proposed[:-3]) < 3


@pytest.mark.parametrize(
    "option",
    [{"layer_types": ["sliding_attention"]}, {"markov_head_type": "rnn"}, {"use_swa": True, "swa_window_size": 4}],
)
def test_an_option_that_we_do_not_compute_is_refused(target, tmp_path, option):
    _, config, _ = written(target, DsparkRecipe(layers=1, markov_rank=8), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | option))
    with pytest.raises(UserError, match="not implemented"):
        load_draft(str(tmp_path), target)


FULL = "full_attention"
SLIDING = "sliding_attention"


@pytest.mark.parametrize(
    ("fields", "windows", "causal"),
    [
        ({"layer_types": [SLIDING, FULL], "sliding_window": 9}, [9, None], [True, False]),
        ({"layer_types": [SLIDING, SLIDING], "sliding_window": 9, "is_causal": False}, [9, 9], [False, False]),
        ({"dflash_config": {"causal": True}}, [None, None], [True, True]),
        ({"dflash_config": {"use_swa": True, "swa_window_size": 9}}, [9, 9], [False, False]),
        ({"sliding_window": 9, "use_sliding_window": False}, [None, None], [False, False]),
    ],
)
def test_windows_and_causality_are_read_as_vllm_does_and_survive_a_save(target, tmp_path, fields, windows, causal):
    _, config, _ = written(target, DflashRecipe(layers=2, depth=3), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config | fields))
    for _ in range(2):
        draft = Block.load(Pretrained(str(tmp_path)), target)
        assert ([sliding_window(layer.self_attn) for layer in draft.layers], draft.causal) == (windows, causal)
        draft.save(tmp_path)
