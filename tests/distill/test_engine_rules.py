"""What the cards say for each engine, and what each is known to serve."""

from dataclasses import replace
from pathlib import Path

import pytest
from transformers import AutoConfig

from distill.drafters import saved_traits, shipped_families
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines import engines
from distill.engines.base import Deployment
from distill.targets import Pretrained
from eval.report.card import write_card
from tests import tiny


def commands(deployment):
    return [engines()[name].instructions(deployment)[1] for name in ("vllm", "sglang")]


def test_the_card_of_a_run_on_a_cpu_starts_sglang_in_half_precision_and_names_llama_cpps_build(runs):
    card = (runs["eagle3"] / "best/README.md").read_text()
    assert "--dtype bfloat16" in card.partition("### SGLang")[2].partition("###")[0]
    assert "commit f5e6915 or later" in card
    assert "sample" not in card.partition("## Serving")[2]


def test_a_card_asks_for_the_sampling_and_the_verification_that_were_measured(runs, tmp_path):
    target = Pretrained(str(runs.target))
    report = tiny.read(runs["eagle3"] / "report.json")
    report |= {"sampling": {"temperature": 1}, "block_verification": True}
    write_card(tmp_path, saved_traits(str(runs["eagle3"]), target), target, report, 3, "d")
    flags = ['"draft_sample_method": "probabilistic"', '"rejection_sample_method": "block"']
    flags += ["--speculative-use-rejection-sampling", "--speculative-use-block-verification"]
    assert all(flag in Path(tmp_path, "README.md").read_text() for flag in flags)
    standalone = Deployment(shipped_families()["lm"][1], target, "d", 3, samples=True, verifies_blocks=True)
    assert "--speculative-use" not in commands(standalone)[1]


def test_a_drafts_shorter_context_limits_the_servers(model):
    draft = replace(shipped_families()["lm"][1], config=AutoConfig.for_model("llama", max_position_embeddings=512))
    vllm, sglang = commands(Deployment(draft, Pretrained(str(model)), "d", 3))
    assert vllm.endswith("--max-model-len 512")
    assert sglang.endswith("--context-length 512")


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_standalone_draft_needs_the_targets_vocabulary_size(model, engine):
    draft = replace(shipped_families()["lm"][1], config=AutoConfig.for_model("llama", vocab_size=60))
    assert "vocab_size" in engines()[engine].limits(draft, Pretrained(str(model)), 3).refused[0]


def test_olmo_2_is_only_warned_of_for_vllm(tmp_path):
    AutoConfig.for_model("olmo2").save_pretrained(tmp_path)
    target = Pretrained(str(tmp_path))
    vllm = engines()["vllm"]
    draft = Eagle3Recipe().traits(target)
    assert vllm.limits(draft, target, 3).refused == []
    assert "olmo2" in next(vllm.warnings(draft, target))
