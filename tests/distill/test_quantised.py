import json

import pytest
import torch
from torch.testing import assert_close

from distill import UserError
from tests import architectures, quantised, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96}
BRIEF = "select.evaluations=1", "eval.depths=[3]", "eval.lookup=false"


@pytest.mark.parametrize(
    ("quantise", "kind"),
    [
        *((quantised.as_fp8, kind) for kind in ("llama", "qwen3_5_moe_text")),
        (quantised.as_mxfp4, "gpt_oss"),
        (quantised.as_compressed, "llama"),
        (quantised.as_awq, "llama"),
    ],
)
def test_the_draft_learns_the_quantised_model(tmp_path, command, job_on_ids, quantise, kind):
    folder = tmp_path / "model"
    text = list(range(3, 30))
    tiny.save_model(folder, **SIZES) if kind == "llama" else architectures.save(folder, kind)
    original = tiny.load_target(folder)
    exact = quantise(folder, tmp_path / "exact")
    ours, theirs, before = (
        each.logits(each.prefill(each.new_cache(), text).final)
        for each in (tiny.load_target(folder), tiny.load_target(exact), original)
    )
    assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    assert not torch.allclose(ours, before, atol=1e-2)
    for family in ("eagle3", "lm") if kind == "llama" else ("eagle3",):
        command("distill", *job_on_ids, *BRIEF, f"target.model={folder}", f"drafter={family}", f"run.dir={family}")
        for sample in tiny.read(f"{family}/samples.jsonl"):
            assert sample["output_ids"] == tiny.generate(exact, sample["prompt_ids"], 12, tiny.STOP)


@pytest.mark.parametrize(("has_file", "cause"), [(True, "quantised with modelopt"), (False, "weight_scale_inv")])
def test_weights_that_would_lose_their_scales_are_refused(tmp_path, has_file, cause):
    folder = tiny.save_model(tmp_path / "model", **SIZES)
    exact = quantised.as_fp8(folder, tmp_path / "exact")
    (folder / "config.json").write_text((exact / "config.json").read_text())
    if has_file:
        (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": "FP8"}}))
    with pytest.raises(UserError, match=cause):
        tiny.load_target(folder)
