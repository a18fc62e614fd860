from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from distill import Document
from distill.drafters import saved_traits
from distill.drafters.block import Dflash2Recipe, DflashRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from tests import jobs, served, tiny
from tests.distill import test_drafters as contract
from train.stored.corpus import CORPUS, KeptDocuments


@pytest.mark.parametrize("is_warm", [False, True], ids=["new", "warm"])
@pytest.mark.parametrize("family", [Eagle3Recipe, DflashRecipe, Dflash2Recipe])
def test_a_draft_with_a_window_trains_as_it_decodes_and_sees_nothing_before_it(target, tmp_path, family, is_warm):
    if is_warm:
        tiny.reloaded(tiny.trainer(target, family(depth=3)).drafter, tmp_path / "full", target)
    recipe = family(depth=3, window=8, init=str(tmp_path / "full") if is_warm else None)
    trainer = tiny.trained(target, recipe, max_steps=3)
    contract.check_decoding_follows_unroll(trainer, tiny.reloaded(trainer.drafter, tmp_path / "saved", target))
    traits = saved_traits(str(tmp_path / "saved"), target.pretrained)
    assert (traits.config.sliding_window, getattr(traits.layout, "causal", False)) == (8, False)

    document = Document(tuple(range(3, 23)), (5, 6, 7, 8))
    taps = trainer.corpus.features([document]).taps
    oldest = 13 if trainer.drafter.parallel else 12  # A block's first slot is the anchor, which takes a place.
    whole, before, inside = (
        contract.unroll_logits(trainer.drafter, [document], torch.cat([0 * taps[:end] + 1, taps[end:]]))[0]
        for end in (0, oldest, oldest + 1)
    )
    assert_close(before, whole)
    assert not torch.allclose(inside, whole, atol=1e-4)


def test_each_engine_is_told_of_the_window_or_said_to_ignore_it(command, small_job, caplog):
    command("distill", *small_job, "drafter.window=9", "serve.engine=llama.cpp", "run.dir=run")
    assert "llama.cpp ignores the draft's sliding window" in caplog.text
    assert "--speculative-draft-window-size 8 " in " ".join(served.from_card("run/best", "SGLang"))
    config = tiny.read("run/best/config.json")
    assert (config["layer_types"], config["sliding_window"]) == (["sliding_attention"], 9)


@pytest.mark.parametrize(
    ("settings", "has_window"),
    [
        ("serve.engine=vllm", True),
        ("serve.engine=llama.cpp", False),
        ("serve.engine=llama.cpp drafter=dflash_small", True),
        ("serve.engine=vllm drafter.window=0", False),
    ],
)
def test_by_default_an_engine_that_serves_a_window_gets_one_that_leaves_training_as_it_is(
    command, small_job, settings, has_window
):
    command("distill", *small_job, *settings.split(), "run.dir=run")
    command("distill", *small_job, *settings.split(), "serve.engine=null", "run.dir=plain")
    longest = max(document.length for document in KeptDocuments(Path("run", CORPUS)))
    windows = [tiny.read(f"{run}/best/config.json").get("sliding_window") for run in ("run", "plain")]
    assert windows == [longest + (8 if "dflash" in settings else 4) if has_window else None, None]
    assert jobs.losses("run") == jobs.losses("plain")


@pytest.mark.parametrize("family", [Eagle3Recipe, DflashRecipe])
@pytest.mark.parametrize(("window", "expected"), [(None, 8), (0, None)])
def test_a_saved_window_stays_unless_it_is_set_to_0(target, tmp_path, family, window, expected):
    tiny.reloaded(tiny.trainer(target, family(depth=3, window=8)).drafter, tmp_path / "first", target)
    recipe = family(depth=3, window=window, init=str(tmp_path / "first"))
    trainer = tiny.trained(target, recipe, max_steps=3)
    contract.check_decoding_follows_unroll(trainer, tiny.reloaded(trainer.drafter, tmp_path / "saved", target))
    traits = saved_traits(str(tmp_path / "saved"), target.pretrained)
    assert getattr(traits.config, "sliding_window", None) == expected
