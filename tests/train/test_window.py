from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from distill import Document
from distill.drafters import saved_traits
from distill.drafters.block import Dflash2Recipe, DflashRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.engines import engines
from tests import served, tiny
from tests.distill import test_drafters as contract
from train.data.stored_corpus import CORPUS, KeptDocuments


@pytest.mark.parametrize("start", ["written", "random", "warm"])
@pytest.mark.parametrize("family", [Eagle3Recipe, DflashRecipe, Dflash2Recipe, DspineRecipe])
def test_a_draft_with_a_window_trains_as_it_decodes_and_sees_nothing_before_it(target, tmp_path, family, start):
    settings = {"depth": 3, "copy_heads": start == "written"}
    is_warm = start == "warm"
    if is_warm:
        tiny.reloaded(tiny.trainer(target, family(**settings)).drafter, tmp_path / "full", target)
    recipe = family(**settings, window=8, init=str(tmp_path / "full") if is_warm else None)
    trainer = tiny.trained(target, recipe, max_steps=3)
    contract.check_decoding_follows_unroll(trainer, tiny.reloaded(trainer.drafter, tmp_path / "saved", target))
    traits = saved_traits(str(tmp_path / "saved"), target.pretrained)
    causal = None if family is DspineRecipe else False  # With None, the sliding layers are causal.
    assert (traits.config.sliding_window, getattr(traits.layout, "causal", False)) == (8, causal)

    document = Document(tuple(range(3, 23)), (5, 6, 7, 8))
    taps = trainer.corpus.features([document]).taps
    oldest = 13 if trainer.drafter.parallel else 12  # A block's first slot is the anchor, which takes a place.
    whole, before, inside = (
        contract.unroll_logits(trainer.drafter, [document], torch.cat([0 * taps[:end] + 1, taps[end:]]))[0]
        for end in (0, oldest, oldest + 1)
    )
    assert_close(before, whole)
    if start != "written":  # Written heads may ignore the window's oldest row.
        assert not torch.allclose(inside, whole, atol=1e-4)


def test_each_engine_is_told_of_the_window_or_said_to_ignore_it(command, small_job, caplog):
    command("distill", *small_job, "drafter.window=9", "serve.engine=llama.cpp", "run.dir=run")
    assert "llama.cpp ignores the draft's sliding window" in caplog.text
    assert "--speculative-draft-window-size 8 " in " ".join(served.from_card("run/best", "SGLang"))
    config = tiny.read("run/best/config.json")
    assert (config["layer_types"], config["sliding_window"]) == (["sliding_attention"], 9)


@pytest.mark.parametrize(
    ("engine", "recipe", "has_window"),
    [
        ("vllm", Eagle3Recipe(), True),
        ("llama.cpp", Eagle3Recipe(), False),
        ("llama.cpp", DflashRecipe(layers=2), True),
        ("vllm", Eagle3Recipe(window=0), False),
    ],
)
def test_by_default_an_engine_that_serves_a_window_gets_one_that_leaves_training_as_it_is(
    target, engine, recipe, has_window
):
    data = tiny.corpus(target, recipe)
    adapted, plain = (
        tiny.trainer(target, each, data) for each in (engines()[engine].adapt(recipe, target.pretrained, data), recipe)
    )
    longest = max(document.length for document in data.documents)
    windows = [getattr(each.drafter.config, "sliding_window", None) for each in (adapted, plain)]
    assert windows == [longest + recipe.depth + 1 if has_window else None, None]
    for step in range(2):
        assert adapted.step(step)["train/loss"] == plain.step(step)["train/loss"]


def test_a_job_gives_its_draft_the_window_that_suits_the_engine(command, small_job):
    command("distill", *small_job, "serve.engine=vllm", "select.evaluations=1", "run.test=false", "run.dir=run")
    longest = max(document.length for document in KeptDocuments(Path("run", CORPUS)))
    assert tiny.read("run/best/config.json")["sliding_window"] == longest + 3


@pytest.mark.parametrize("family", [Eagle3Recipe, DflashRecipe])
@pytest.mark.parametrize(("window", "expected"), [(None, 8), (0, None)])
def test_a_saved_window_stays_unless_it_is_set_to_0(target, tmp_path, family, window, expected):
    tiny.reloaded(tiny.trainer(target, family(depth=3, window=8)).drafter, tmp_path / "first", target)
    recipe = family(depth=3, window=window, init=str(tmp_path / "first"))
    trainer = tiny.trained(target, recipe, max_steps=3)
    contract.check_decoding_follows_unroll(trainer, tiny.reloaded(trainer.drafter, tmp_path / "saved", target))
    traits = saved_traits(str(tmp_path / "saved"), target.pretrained)
    assert getattr(traits.config, "sliding_window", None) == expected
