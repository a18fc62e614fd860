"""What makes many replies cheap, against the plain way: prompts that share their tokens, and drawing for many rows."""

from collections import Counter
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from distill.sampling import Sampling, best_tokens, draw
from distill.targets import ReplyWriter, stored_form
from distill.targets.generation.choice import sample_rows
from distill.targets.generation.trunks import find_trunks
from tests import tiny


@pytest.mark.parametrize(("kernels", "page"), [("auto", 0), ("stock", 8)])
def test_repeats_and_branches_are_read_once_and_keep_their_features(model, monkeypatch, kernels, page):
    target = tiny.load_target(model, kernels)
    trunks = [(*prompt, *range(10, 50)) for prompt in tiny.prompts(2)]
    like = [prompt for trunk in trunks for prompt in (trunk, trunk, trunk[:30], (*trunk[:35], 7), (*trunk[:33], 8, 9))]
    others = tiny.prompts(3, seed=1)
    writer = ReplyWriter(target, tiny.GREEDY, 4, taps=(1,), batch_size=4, page=page)
    alone = {prompt: next(replace(writer, batch_size=1).write([prompt]))[0] for prompt in {*like, *others}}
    read = []
    forward = target.forward
    monkeypatch.setattr(target, "forward", lambda c, x, *a, **k: read.append(x.numel()) or forward(c, x, *a, **k))

    written = list(writer.write([*like, *others]))

    assert sum(read) <= sum(map(len, trunks)) + 12 * len(others) + 4 * len(written)
    assert Counter(document for document, _ in written) == Counter(alone[prompt] for prompt in (*like, *others))
    for document, features in written:
        expected = stored_form(target.prefill(target.new_cache(), document.tokens, (1,)))[0]
        assert_close(features, expected, atol=0.02, rtol=0.02)


def test_prompts_get_a_trunk_only_where_that_saves_enough():
    trunk = (1, 2, *range(10, 30))
    branch = (*trunk[:15], 5)
    prompts = [branch, (1, 2, 10, 11, *range(40, 60)), trunk]
    assert find_trunks(prompts, 2, least=13) == {trunk: trunk, branch: trunk}
    assert find_trunks(prompts, 2, least=14) == {}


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
