"""What makes many replies cheap, against the plain way: prompts that share their tokens, and drawing for many rows."""

import pytest
import torch

from distill.sampling import Sampling, best_tokens, draw
from distill.targets import ReplyWriter
from distill.targets.generation.choice import sample_rows
from tests import tiny


def test_a_prompt_of_one_token_gets_its_reply_and_features(target, model):
    ((document, features),) = ReplyWriter(target, tiny.GREEDY, 3, taps=(1,)).write([(5,)])
    assert list(document.reply) == tiny.generate(model, (5,), 3)
    assert features.shape == (3, 64)


@pytest.mark.parametrize("vocabulary", [4096, 1001])
@pytest.mark.parametrize("settings", [{}, {"top_p": 0.9}, {"top_k": 5}, {"top_k": 400, "top_p": 0.8}], ids=str)
def test_many_rows_draw_what_the_plain_way_draws(vocabulary, settings):
    """The rows go from flat to sure, so that some have a wide nucleus. Rounding makes ties."""
    generator = torch.Generator().manual_seed(0)
    logits = (torch.randn(60, vocabulary, generator=generator) * torch.linspace(1, 4, 60)[:, None]).round(decimals=1)
    uniforms = torch.rand(60, generator=generator, dtype=torch.float64)
    sampling = Sampling(0.8, **settings)
    assert sample_rows(sampling, logits, uniforms) == draw(sampling.probabilities(logits), uniforms).tolist()


def test_the_best_tokens_are_found_even_if_they_share_a_group():
    logits = torch.randn(3, 4096, generator=torch.Generator().manual_seed(0))
    logits[0, ::256] += 9
    assert torch.equal(best_tokens(logits, 20), logits.topk(20).indices.sort().values)
