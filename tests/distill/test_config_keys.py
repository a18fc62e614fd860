"""Which keys in the config of a draft from elsewhere are notes, and which are options that we do not compute."""

import json

import pytest

from distill import UserError
from distill.drafters import saved_traits
from tests import tiny

NOTES = {
    "attention_mode": "mha",
    "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
    "is_llama_config": True,
    "unsloth_version": "2025.3.1",
    "unsloth_fixed": True,
    "learning_rate": 1e-4,
    "num_epochs": 3,
    "trained_on": ["chat", "code"],
}
OPTIONS = {
    "attention_sink_bias": True,
    "clip_mlp_output": 4.0,
    "final_logit_softcapping": 30.0,
    "is_neox_style": False,
    "mtp_config": {"mtp_t1_residual": True},
    "quantization_config": {"quant_method": "fp8"},
    "rope_interleaved": True,
    "shift_label": True,
    "use_gemma_norm": True,
}


@pytest.fixture(params=["eagle3", "dflash", "dflash2", "dspine"])
def traits_with(request, target, tmp_path):
    tiny.trainer(target, tiny.RECIPES[request.param]).drafter.save(tmp_path)
    fields = tiny.read(tmp_path / "config.json")

    def read(more):
        (tmp_path / "config.json").write_text(json.dumps(fields | more))
        return saved_traits(str(tmp_path), target.pretrained)

    return read


def test_notes_change_nothing(traits_with):
    assert traits_with(NOTES) == traits_with({})


def test_each_option_is_refused_by_name(traits_with):
    for key, value in OPTIONS.items():
        with pytest.raises(UserError, match=f"uses {key}.*not implemented"):
            traits_with({key: value})
