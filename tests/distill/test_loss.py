import dataclasses

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from distill.batch import Batch
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.sampling import Sampling
from tests import tiny

RECIPES = tiny.RECIPES | {
    "dspark": dataclasses.replace(tiny.RECIPES["dspark"], confidence=False),
    "eagle3-head": Eagle3Recipe(vocab_size=40, train_head=True),
    "lm-embeddings": LmRecipe(layers=2, train_embeddings=True),
}


def plain_kl(trainer, target, batch, features, sampling):
    """All logits at once, by torch's own KL."""
    drafter = trainer.drafter
    depth = trainer.loss.depth
    chain, valid = batch.chain(depth)
    temperature = sampling.temperature or trainer.config.greedy_temperature
    states = drafter.unroll(batch, features.taps, depth).states
    previous = batch.tokens[chain]
    logits = drafter.training_logits(states, previous)
    labels = trainer.loss.teacher.draft_index[batch.labels[chain]]
    log_q = (logits / temperature).log_softmax(-1)
    extra = drafter.extra_loss(states, previous, logits, labels, temperature)
    p = dataclasses.replace(sampling, temperature=temperature).probabilities(target.logits(features.final))
    p = F.normalize(p[:, drafter.vocabulary], 1)[chain]
    losses = F.kl_div(log_q, p, reduction="none").sum(-1) + (0 if extra is None else extra)
    return (losses * valid * 0.8 ** torch.arange(depth)).sum()


@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.7, top_k=8)], ids=["greedy", "sampled"])
def test_chunked_and_plain_losses_have_equal_gradients(target, name, sampling):
    trainer = tiny.trained(target, RECIPES[name], sampling=sampling, max_steps=2, chunk=10, greedy_temperature=0.5)
    documents = trainer.corpus.documents[:3]
    batch = Batch.pack(documents, torch.device("cpu"))
    features = trainer.corpus.features(documents)
    parameters = [parameter for parameter in trainer.drafter.parameters() if parameter.requires_grad]

    chunked, _ = trainer.loss(trainer.drafter, batch, features)
    plain = plain_kl(trainer, target, batch, features, sampling)

    assert_close(chunked, plain, atol=1e-3, rtol=1e-5)
    for ours, theirs in zip(*(torch.autograd.grad(loss / 50, parameters) for loss in (chunked, plain)), strict=True):
        assert theirs.abs().max() > 0
        assert_close(ours, theirs, atol=2e-5, rtol=1e-4)


def test_the_head_never_sees_more_than_a_chunk(target, monkeypatch):
    trainer = tiny.trainer(target, tiny.RECIPES["eagle3"], chunk=9)
    sizes = []
    trainer.drafter.lm_head.register_forward_hook(lambda _, inputs, output: sizes.append(output[..., 0].numel()))
    trainer.step(0)
    assert max(sizes) == 9
    assert sum(sizes) == 3 * 13 * 3  # Documents x anchors x depth: none for the prompts.


def test_the_target_as_its_own_draft_has_no_loss(target):
    metrics = tiny.trainer(target, LmRecipe(layers=4, depth=3), sampling=Sampling(1.0)).step(0)
    assert metrics["train/loss"] == pytest.approx(0, abs=1e-4)  # Features are rounded to bf16.
    assert metrics["train/acceptance_3"] == pytest.approx(1, abs=5e-3)
