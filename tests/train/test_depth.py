"""Training ends as deep as decoding goes, and can favour the anchors where rounds begin."""

import pytest
import torch

from distill import Batch, Document
from distill.drafters import Deepening
from distill.drafters.eagle3 import Eagle3Recipe
from distill.objectives.on_policy import anchor_weights
from tests import tiny
from train.step import Trainer

EAGLE3 = tiny.RECIPES["eagle3"]


def deepened(plain, deepening):
    return Trainer(plain.drafter, plain.loss, plain.corpus, plain.config, lr=0.01, seed=0, deepening=deepening)


@pytest.mark.parametrize(
    ("settings", "decoded_depth", "depths"),
    [
        ({}, 5, [3] * 7 + [5] * 3),
        ({}, 2, [3] * 10),
        ({"depth": 2, "final_depth": 4, "deep_share": 0.5}, 3, [2] * 5 + [4] * 5),
        ({"deep_share": 0}, 5, [3] * 10),
    ],
)
def test_the_unroll_deepens_to_the_largest_proposal_depth(target, settings, decoded_depth, depths):
    recipe = Eagle3Recipe(**settings)
    trainer = deepened(tiny.trainer(target, recipe, max_steps=10), recipe.deepening(decoded_depth))
    assert [sum(key.startswith("train/acceptance_") for key in trainer.step(step)) for step in range(10)] == depths


def test_deep_steps_make_no_more_predictions_and_do_not_depend_on_the_steps_before(target):
    def predictions(steps):
        plain = tiny.trainer(target, EAGLE3, tiny.corpus(target, EAGLE3, length=13), max_steps=4)
        trainer = deepened(plain, Deepening(6, share=0.5))
        return [trainer.accumulate(step) for step in steps]

    _, (_, shallow), (loss, deep) = predictions([0, 1, 2])
    assert (shallow[0, 0] * 3, deep[0, 0] * 6) == (108, 108)
    assert predictions([2])[0][0] == loss


def test_round_weights_are_where_replayed_rounds_begin():
    batch = Batch.pack([Document((1, 1), (1,) * 7), Document((1,), (1,) * 3)], torch.device("cpu"))
    hits = [[1, 0], [1, 1], [1, 1], [0, 0], [0, 0], [0, 1], [0.25, 0], [0, 0]]
    weights = anchor_weights(batch, torch.tensor(hits), share=1.0)
    assert weights.tolist() == pytest.approx([2, 0, 2, 0, 0, 2, 1 / 0.875, 0.75 / 0.875])


def test_on_policy_changes_the_gradient_and_not_the_reported_loss(target):
    plain, weighted = (tiny.trained(target, EAGLE3) for _ in range(2))
    weighted.loss.on_policy = 1.0
    first = plain.step(0)
    second = weighted.step(0)
    assert first["train/loss"] == second["train/loss"]
    assert first["train/grad_norm"] != pytest.approx(second["train/grad_norm"], rel=1e-3)


def test_late_taps_follow_the_targets_depth():
    found = [Eagle3Recipe(late_taps=True).usual_taps(layers) for layers in (30, 8, 4)]
    assert found == [[2, 22, 29], [2, 6, 7], [0, 2, 3]]
