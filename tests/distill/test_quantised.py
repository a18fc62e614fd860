import json

import pytest
import torch
from torch.testing import assert_close

from distill import Sampler, UserError
from distill.drafters import Shape
from eval.decode import decode
from tests import architectures, quantised, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96}


@pytest.mark.parametrize(
    ("quantise", "kind"),
    [
        *((quantised.as_fp8, kind) for kind in ("llama", "qwen3_5_moe_text")),
        (quantised.as_mxfp4, "gpt_oss"),
        (quantised.as_compressed, "llama"),
        (quantised.as_awq, "llama"),
    ],
)
def test_the_draft_learns_the_quantised_model(tmp_path, quantise, kind):
    folder = tmp_path / "model"
    text = list(range(3, 30))
    tiny.save_model(folder, **SIZES) if kind == "llama" else architectures.save(folder, kind)
    original = tiny.load_target(folder)
    exact = quantise(folder, tmp_path / "exact")
    target = tiny.load_target(folder)
    ours, theirs, before = (
        each.logits(each.prefill(each.new_cache(), text).final) for each in (target, tiny.load_target(exact), original)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, before, atol=1e-2)
    prompt = tiny.prompts(1)[0]
    expected = tiny.generate(exact, prompt, 8)
    for family in ("eagle3", "lm") if kind == "llama" else ("eagle3",):
        recipe = tiny.RECIPES[family]
        trainer = tiny.trained(target, recipe, data=tiny.corpus(target, recipe, count=3, length=8), max_steps=1)
        assert list(next(d.reply for d in trainer.corpus.documents if d.prompt == prompt)) == expected
        draft = tiny.reloaded(trainer.drafter, tmp_path / family, target)
        assert decode(target, prompt, 8, Sampler(tiny.GREEDY), draft, Shape(3)).output_ids == expected


@pytest.mark.parametrize(("has_file", "cause"), [(True, "quantised with modelopt"), (False, "weight_scale_inv")])
def test_weights_that_would_lose_their_scales_are_refused(tmp_path, has_file, cause):
    folder = tiny.save_model(tmp_path / "model", **SIZES)
    exact = quantised.as_fp8(folder, tmp_path / "exact")
    (folder / "config.json").write_text((exact / "config.json").read_text())
    if has_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(UserError, match=cause):
        tiny.load_target(folder)
