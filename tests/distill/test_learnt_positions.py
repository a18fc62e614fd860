"""A standalone draft with a table of positions, on texts that are longer than the table."""

import pytest
from torch.testing import assert_close

from distill import Sampler, Sampling
from distill.drafters import Shape, load_draft
from distill.drafters.lm import LmRecipe
from eval.decode import decode
from tests import tiny

POSITIONS = 12


@pytest.fixture(scope="module", params=["gpt2", "gpt_bigcode"])
def short(request, tmp_path_factory):
    sizes = {"max_position_embeddings": POSITIONS, "head_dim": ..., "num_key_value_heads": ...}
    return tiny.save_model(tmp_path_factory.mktemp("short"), request.param, **sizes)


@pytest.mark.parametrize("shape", [Shape(3), Shape(3, nodes=6)], ids=["chain", "tree"])
@pytest.mark.parametrize("length", [5, 2 * POSITIONS])
def test_it_decodes_the_targets_own_reply(target, model, short, shape, length):
    prompt = tuple(range(3, 3 + length))
    output = decode(target, prompt, 20, Sampler(tiny.GREEDY), load_draft(str(short), target), shape).output_ids
    assert output == tiny.generate(model, prompt, 20)


def test_it_trains(target, short):
    trainer = tiny.trainer(target, LmRecipe(model=str(short)), batch_size=6)
    assert min(len(document.tokens) for document in trainer.corpus.documents) > POSITIONS
    losses = [trainer.step(step)["train/loss"] for step in range(trainer.steps)]
    assert losses[-1] < losses[0]


def test_a_draft_with_rope_counts_on_past_its_context(target, tmp_path):
    distributions = []
    for context in (POSITIONS, 2048):
        draft = load_draft(str(tiny.save_model(tmp_path / str(context), max_position_embeddings=context)), target)
        state = draft.start(list(range(3, 40)), None)
        distributions.append(state.propose(Shape(1), Sampler(Sampling(1.0))).probabilities)
    assert_close(*distributions)


def test_timing_rounds_stays_within_a_targets_learnt_positions(command, small_job, tmp_path):
    target = tiny.save_model(
        tmp_path / "short", "gpt2", max_position_embeddings=29, head_dim=..., num_key_value_heads=...
    )
    command("distill", *small_job, f"target.model={target}", "eval.with_lookup=true", "eval.depths=[7]", "run.dir=run")
    assert tiny.read("run/report.json")["identical_outputs"] == 3
