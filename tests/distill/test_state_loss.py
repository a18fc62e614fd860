"""The loss on the state that the draft's head reads, and Muon's momentum."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distill.objectives.states import StateLoss
from tests import tiny


def test_it_is_the_cosine_distance_without_the_shared_direction():
    loss = StateLoss(2.0, torch.tensor([1.0, 0, 0]))
    final = torch.tensor([[9.0, 1, 0], [9, 0, 1]])
    states = torch.tensor([[-5.0, 3, 0], [9, 3, 0], [9, 0, -1]])
    assert loss(states, final, torch.tensor([0, 1, 1])).tolist() == pytest.approx([0, 2, 4])


def test_its_gradient_is_autograds():
    torch.manual_seed(0)
    shared = F.normalize(torch.randn(8), dim=0)
    states = torch.randn(3, 2, 8, requires_grad=True)
    final = torch.randn(4, 8)
    rows = torch.randint(4, (3, 2))
    own, wanted = (x - (x @ shared)[..., None] * shared for x in (states, final[rows]))
    losses = StateLoss(2.0, shared)(states, final, rows), 2 * (1 - F.cosine_similarity(own, wanted, dim=-1))
    assert_close(*(torch.autograd.grad(each.square().sum(), states) for each in losses))


def test_each_key_changes_what_is_trained(command, small_job):
    def losses(name, *more):
        short = "train.max_steps=4", "train.log_every=1", "select.evaluations=1", "eval.depths=[2]", "run.test=false"
        command("distill", *small_job, *short, "train.state_weight=0", f"run.dir={name}", *more)
        return [row["train/loss"] for row in tiny.read(f"{name}/metrics.jsonl") if "train/loss" in row]

    usual = losses("usual")
    assert losses("state", "train.state_weight=2")[0] > usual[0]
    first, *later = losses("momentum", "train.momentum=0.5")
    assert first == usual[0]
    assert later != usual[1:]


def test_training_pulls_the_state_towards_the_targets(target):
    def added(weight):
        """The state loss of a draft that was trained with this weight."""
        trainer = tiny.trainer(target, tiny.RECIPES["eagle3"], max_steps=20)
        trainer.loss.state_loss = StateLoss.fit(weight, trainer.corpus)
        for step in range(trainer.steps):
            trainer.step(step)
        values = []
        for probe in (0, 1):
            trainer.loss.state_loss = StateLoss.fit(probe, trainer.corpus)
            values.append(float(trainer.accumulate(0)[0]))
        return values[1] - values[0]

    assert 0 < added(8) < 0.8 * added(0)
