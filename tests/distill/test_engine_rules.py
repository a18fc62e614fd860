"""What each engine is known to serve, and what the cards say for it."""

from dataclasses import replace

import pytest
from transformers import AutoConfig

from distill import UserError
from distill.drafters import Traits, shipped_families
from distill.drafters.block import Dflash2Recipe, DflashRecipe, DsparkRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.engines import engines
from distill.engines.launch import Deployment
from distill.engines.rules import LoopSettings
from distill.targets import Pretrained
from eval.report.card import Card, write_card
from tests import tiny

CHAIN = LoopSettings(depth=3)


def commands(deployment):
    return [engines()[name].instructions(deployment).text for name in ("vllm", "sglang")]


def check(engine, recipe, target, loop=CHAIN):
    return engines()[engine].check_plan(recipe.traits(target), target, loop)


def on_paper(folder, kind):
    AutoConfig.for_model(kind).save_pretrained(folder)
    return Pretrained(str(folder))


def test_the_tables_name_only_shipped_families():
    assert {family for engine in engines().values() for family in engine.families} == set(shipped_families())


@pytest.mark.parametrize(
    ("engine", "recipe", "cause"),
    [
        ("transformers", Eagle3Recipe(), "the eagle3 family; use lm or dflash"),
        ("sglang", DsparkRecipe(vocab_size=40), "drafter.vocab_size=null"),
        ("sglang", DflashRecipe(taps=[0, 2]), "taps layer 0"),
        ("llama.cpp", Dflash2Recipe(), "set drafter.selector_top_k=5"),
        ("vllm", Dflash2Recipe(vocab_size=40), "drafter.vocab_size=null"),
        ("vllm", DspineRecipe(vocab_size=40), "drafter.vocab_size=null"),
        *((engine, DspineRecipe(), "the dspine family; use lm") for engine in ("sglang", "llama.cpp", "transformers")),
        ("llama.cpp", Eagle3Recipe(fc_norm=True), "drafter.fc_norm=false"),
        ("llama.cpp", Eagle3Recipe(norm_output=True), "drafter.norm_output=false"),
    ],
)
def test_what_an_engine_cannot_serve_is_refused(target, engine, recipe, cause):
    with pytest.raises(UserError, match=cause):
        check(engine, recipe, target.pretrained)


@pytest.mark.parametrize(
    ("engine", "recipe", "ignored"),
    [
        ("sglang", DflashRecipe(vocab_size=40), ["the reduced vocabulary"]),
        ("vllm", LmRecipe(layers=2, vocab_size=40), ["the reduced vocabulary"]),
        ("llama.cpp", DflashRecipe(depth=2), ["depths above the block's 2"]),
        ("llama.cpp", Dflash2Recipe(selector_top_k=5, vocab_size=40), []),
        ("vllm", Eagle3Recipe(), []),
        ("vllm", DspineRecipe(depth=2), []),
        *((engine, Eagle3Recipe(fc_norm=True, norm_output=True), []) for engine in ("vllm", "sglang")),
    ],
)
def test_what_an_engine_ignores_is_warned_of(target, engine, recipe, ignored):
    warnings = check(engine, recipe, target.pretrained)
    assert [text.partition(" ignores ")[2].partition(";")[0] for text in warnings] == ignored


def test_the_options_of_our_own_loop_are_warned_of_where_an_engine_lacks_them(target):
    loop = LoopSettings(depth=3, samples=True, tree_nodes=True, block_verification=True)
    found = {name: check(name, Eagle3Recipe(), target.pretrained, loop) for name in ("llama.cpp", "sglang")}
    assert [text.split()[2] for text in found["llama.cpp"]] == ["eval.tree_nodes.", "eval.block_verification.", "draft"]
    assert ["grows trees by its own rule" in text for text in found["sglang"]] == [True]


@pytest.mark.parametrize(
    ("kind", "engine", "recipe", "cause"),
    [
        ("gemma2", "transformers", DflashRecipe(), "cannot serve dflash on a Gemma"),
        ("granite", "sglang", Eagle3Recipe(), "cannot serve eagle3, which reads the layers of a granite"),
        ("qwen2", "sglang", DflashRecipe(), "use drafter=eagle3"),
    ],
)
def test_a_target_that_an_engine_cannot_tap_is_refused(tmp_path, kind, engine, recipe, cause):
    with pytest.raises(UserError, match=cause):
        check(engine, recipe, on_paper(tmp_path, kind))


@pytest.mark.parametrize("kind", ["olmo2", "smollm3"])
def test_a_target_that_vllm_may_not_tap_is_only_warned_of(tmp_path, kind):
    (warning,) = check("vllm", Eagle3Recipe(), on_paper(tmp_path, kind))
    assert f"no access to the layers of a {kind}" in warning


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_a_standalone_draft_needs_the_targets_vocabulary_size_unless_training_will_pad_it(target, engine):
    draft = replace(shipped_families()["lm"][1], config=AutoConfig.for_model("llama", vocab_size=60))
    engines()[engine].check_plan(draft, target.pretrained, CHAIN)
    assert "vocab_size" in engines()[engine].limits(draft, target.pretrained, 3).refused[0]


def test_a_users_family_is_served_by_the_engines_in_its_methods_alone(target):
    class Mine(Traits):
        methods = {"vllm": "mine"}  # noqa: RUF012  As the manual has it.

    draft = Mine("dflash")  # It takes nothing from a shipped family of the same name.
    assert [name for name, engine in engines().items() if engine.method(draft)] == ["vllm"]
    assert '"method": "mine"' in engines()["vllm"].instructions(Deployment(draft, target.pretrained, "d", 3)).text


def test_a_users_recipe_is_adapted_to_the_engine_by_name(target):
    class Mine(LmRecipe):
        def for_engine(self, engine, target, corpus):
            return replace(self, depth=5 if engine == "sglang" else 2)

    assert [engines()[name].adapt(Mine(), target.pretrained, None).depth for name in ("sglang", "vllm")] == [5, 2]


def test_a_drafts_shorter_context_limits_the_servers(target):
    draft = replace(shipped_families()["lm"][1], config=AutoConfig.for_model("llama", max_position_embeddings=512))
    vllm, sglang = commands(Deployment(draft, target.pretrained, "d", 3))
    assert vllm.endswith("--max-model-len 512")
    assert sglang.endswith("--context-length 512")


def test_the_card_of_a_run_on_a_cpu_starts_sglang_in_half_precision_and_names_llama_cpps_build(runs):
    card = (runs["eagle3"] / "best/README.md").read_text()
    assert "--dtype bfloat16" in card.partition("### SGLang")[2].partition("###")[0]
    assert "commit f5e6915 or later" in card
    assert "sample" not in card.partition("## Serving")[2]


def test_a_card_asks_for_the_sampling_and_the_verification_that_were_measured(runs, target, tmp_path):
    report = tiny.read(runs["eagle3"] / "report.json") | {"sampling": {"temperature": 1}, "block_verification": True}
    draft = Eagle3Recipe().traits(target.pretrained)
    write_card(tmp_path, Card(draft=draft, target=target.pretrained, report=report, depth=3, place="d"))
    flags = ['"draft_sample_method": "probabilistic"', '"rejection_sample_method": "block"']
    flags += ["--speculative-use-rejection-sampling", "--speculative-use-block-verification"]
    assert all(flag in (tmp_path / "README.md").read_text() for flag in flags)
    standalone = Deployment(shipped_families()["lm"][1], target.pretrained, "d", 3, samples=True, verifies_blocks=True)
    assert "--speculative-use" not in commands(standalone)[1]
