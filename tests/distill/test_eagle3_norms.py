"""EAGLE-3.1's norms in a new draft. tests/engines/test_forward.py holds them against vLLM."""

from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file

from distill import UserError
from distill.drafters.eagle3 import Eagle3Recipe
from tests import exports, tiny
from tests.distill import test_drafters as contract
from tests.distill import test_heads as heads

NORMS = {"fc_norm": True, "norm_output": True}


def test_they_are_trained_and_saved_and_a_warm_start_keeps_them(target, tmp_path):
    trainer = tiny.trained(target, Eagle3Recipe(**NORMS), max_steps=2)
    contract.check_decoding_follows_unroll(trainer, tiny.reloaded(trainer.drafter, tmp_path, target))
    assert NORMS.items() <= tiny.read(tmp_path / "config.json").items()
    assert (load_file(tmp_path / "model.safetensors")["fc_norm.2.weight"] != 1).any()
    assert tiny.trainer(target, Eagle3Recipe(init=str(tmp_path))).drafter.layout == trainer.drafter.layout


def test_the_written_heads_copy_from_normed_taps(tmp_path):
    target = tiny.load_target(tiny.save_model(tmp_path, tokens=heads.TOKENS, **heads.SHAPES["yarn"]))
    assert heads.copied_share(target, **NORMS) > 0.7


@pytest.mark.parametrize("name", NORMS)
def test_a_trained_draft_cannot_gain_one(target, tmp_path, name):
    recipe = Eagle3Recipe(init=str(exports.save(tmp_path / "draft", target, Eagle3Recipe())))
    with pytest.raises(UserError, match=f"Unset drafter.{name}"):
        replace(recipe, **{name: True}).feature_layers(target.pretrained)


def test_llama_cpp_refuses_them_before_any_reply_is_written_and_in_an_export(command, small_job, target, tmp_path):
    with pytest.raises(SystemExit, match=r"cannot serve fc_norm.*drafter\.fc_norm=false"):
        command("distill", *small_job, "drafter.fc_norm=true", "serve.engine=llama.cpp", "run.dir=run")
    assert not list(Path().rglob("*.safetensors"))
    draft = exports.save(tmp_path / "draft", target, Eagle3Recipe(norm_output=True))
    with pytest.raises(SystemExit, match=r"cannot serve norm_output.* With format=native, vllm or sglang serves it"):
        command("export", f"draft={draft}", f"target.model={target.pretrained.name}", "format=gguf")
