import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare

from distill.drafters.block import Dflash2Recipe, DsparkRecipe
from distill.drafters.block.dspine import DspineRecipe
from distill.drafters.eagle3 import Eagle3Recipe
from distill.drafters.lm import LmRecipe
from distill.drafters.loading import load_draft
from distill.drafters.lookup import Lookup
from distill.drafters.proposal import Shape
from distill.runtime.device import KERNELS
from distill.sampling import Sampler, Sampling
from eval import verify
from eval.decode import decode
from eval.with_lookup.pair import WithLookup
from eval.with_lookup.prices import Prices
from tests import tiny


@pytest.mark.parametrize("kernels", KERNELS)
def test_greedy_output_equals_stock_generate(model, saved_draft, kernels):
    target = tiny.load_target(model, kernels)
    drafts = [None, Lookup(), *(load_draft(saved_draft(name), target) for name in tiny.RECIPES)]
    prompts = tiny.prompts(3)
    for prompt, shape in zip(prompts, (Shape(1), Shape(4), Shape(4, nodes=12)), strict=True):
        expected = tiny.generate(model, prompt, 25)
        for draft in drafts:
            result = decode(target, prompt, 25, Sampler(tiny.GREEDY), draft, shape)
            assert result.output_ids == expected
            assert sum(result.rounds) == 24


@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.9, top_k=20)], ids=["greedy", "sampled"])
def test_the_target_as_its_own_draft_fills_every_round(target, model, sampling):
    draft = load_draft(str(model), target)
    result = decode(target, tiny.prompts(1)[0], 23, Sampler(sampling), draft, Shape(4))
    assert result.rounds == [5, 5, 5, 5, 2]
    assert result.proposed == result.accepted == [4, 4, 4, 4, 1]
    assert not any(result.corrected)


def test_a_stop_token_ends_the_reply_wherever_it_falls_in_a_round(model):
    target = tiny.load_target(model)
    prompt = tiny.prompts(1)[0]
    draft = load_draft(str(model), target)
    for stop in set(tiny.generate(model, prompt, 9)):
        target.stop_tokens = frozenset([stop])
        result = decode(target, prompt, 30, Sampler(tiny.GREEDY), draft, Shape(3))
        assert result.output_ids == tiny.generate(model, prompt, 30, stop)
        assert sum(result.rounds) == len(result.output_ids) - 1


def test_the_baseline_captures_no_features(target, monkeypatch):
    read = target.forward
    taps = []

    def forward(*given, **named):
        features = read(*given, **named)
        taps.append(features.taps.shape[-1])
        return features

    monkeypatch.setattr(target, "forward", forward)
    assert decode(target, tiny.prompts(1)[0], 4, Sampler(tiny.GREEDY)).rounds == [1, 1, 1]
    assert taps == [0] * 4


TOKENS = 6
LENGTH = 4
PROMPT = (1, 3, 4, 5, 3, 4, 0, 3)
DRAWS = 600
CUT_BY_CONFIDENCE = DsparkRecipe(layers=1, depth=2, markov_rank=4), LmRecipe(layers=1, vocab_size=5)


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    folder = tmp_path_factory.mktemp("narrow")
    return tiny.load_target(tiny.save_model(folder, tokens=TOKENS, num_hidden_layers=3, initializer_range=0.25))


def fit(target, draft, sampling, min_confidence=0.0, nodes=0, verifier=verify.verify):
    """The p-value of whole decoded replies against their exact probabilities, taken from stock `generate`."""
    model = target.pretrained.load(torch.float32)
    model.generation_config.eos_token_id = None
    replies = torch.tensor(list(itertools.product(range(TOKENS), repeat=LENGTH)))
    exact = torch.ones(len(replies), dtype=torch.float64)
    for position in range(LENGTH):
        tokens = torch.cat([torch.tensor(PROMPT).expand(len(replies), -1), replies[:, :position]], 1)
        options = {"do_sample": True, "max_new_tokens": 1, "output_scores": True, "return_dict_in_generate": True}
        (scores,) = model.generate(tokens, attention_mask=torch.ones_like(tokens), **options, **vars(sampling)).scores
        exact *= scores.softmax(-1).gather(1, replies[:, position, None])[:, 0]

    sampler = Sampler(sampling, seed=1)
    counts = Counter(
        tuple(decode(target, PROMPT, LENGTH, sampler, draft, Shape(2, min_confidence, nodes), verifier).output_ids)
        for _ in range(DRAWS)
    )
    seen = torch.tensor([counts[tuple(reply)] for reply in replies.tolist()])
    expected = exact / exact.sum() * DRAWS
    if seen[exact == 0].any():
        return 0.0
    common = expected >= 5
    seen, expected = ([*x[common].tolist(), float(x[~common].sum())] for x in (seen, expected))
    return chisquare(*((x if expected[-1] else x[:-1]) for x in (seen, expected))).pvalue


@pytest.mark.parametrize(
    ("recipe", "sampling"),
    [
        (None, Sampling(0.8, top_p=0.9)),
        ("lookup", Sampling(1.0)),
        (LmRecipe(layers=1), Sampling(1.3, top_p=0.85)),
        (LmRecipe(layers=2), Sampling(0.7, top_k=3)),
        (Eagle3Recipe(vocab_size=4), Sampling(0.7, top_k=3)),
        (Dflash2Recipe(layers=1, depth=2, vocab_size=4, selector_rank=4, selector_top_k=2), Sampling(0.8)),
        (DspineRecipe(layers=2, depth=2, message_dim=4, transition_top_k=3), Sampling(0.8)),
        *((recipe, Sampling(1.0)) for recipe in CUT_BY_CONFIDENCE),
    ],
    ids=[
        "plain",
        "lookup",
        "lm-top-p",
        "lm-top-k",
        "eagle3-reduced-top-k",
        "dflash2",
        "dspine",
        "dspark-cut",
        "lm-cut",
    ],
)
def test_sampled_output_has_the_targets_exact_distribution(narrow, tmp_path, recipe, sampling):
    draft = Lookup() if recipe == "lookup" else None
    if recipe and not draft:
        draft = tiny.reloaded(tiny.trained(narrow, recipe, sampling=sampling, max_steps=3).drafter, tmp_path, narrow)
    assert fit(narrow, draft, sampling, min_confidence=0.5 if recipe in CUT_BY_CONFIDENCE else 0) > 1e-3


@pytest.mark.parametrize(
    ("prices_of_tokens", "verifier"),
    [(Prices(0, 0, 0), verify.verify), (Prices(0.1, 0.1, 0.04), verify.verify_block)],
    ids=["free", "cut-block"],
)
def test_sampled_output_is_exact_with_lookup(narrow, tmp_path, prices_of_tokens, verifier):
    sampling = Sampling(0.9, top_k=4)
    draft = tiny.trained(narrow, Eagle3Recipe(vocab_size=4), sampling=sampling, max_steps=3).drafter
    pair = WithLookup(tiny.reloaded(draft, tmp_path, narrow), prices_of_tokens, {})
    assert fit(narrow, pair, sampling, verifier=verifier) > 1e-3


def test_that_check_fails_on_a_wrong_acceptance_rule(narrow, tmp_path, monkeypatch):
    monkeypatch.setattr(verify, "accepts", lambda p, q, sampler: sampler.coins(p))
    draft = tiny.reloaded(tiny.trainer(narrow, LmRecipe(layers=2)).drafter, tmp_path, narrow)
    assert fit(narrow, draft, Sampling(0.7, top_k=3)) < 1e-6


def test_drafting_ends_where_the_drafts_own_confidence_runs_out(target, model):
    prompt = tiny.prompts(1)[0]
    draft = load_draft(str(model), target)
    result = decode(target, prompt, 30, Sampler(tiny.GREEDY), draft, Shape(9, min_confidence=0.002))
    tokens = torch.tensor([[*prompt, *result.output_ids]])
    top = target.pretrained.load()(tokens).logits[0, len(prompt) :].softmax(-1).max(-1).values
    assert result.output_ids == tiny.generate(model, prompt, 30)
    assert 1 < result.proposed[0] == 1 + (top.cumprod(0) >= 0.002).sum() < 9


@pytest.mark.parametrize("how", [{"nodes": 5}, {"verifier": verify.verify_block}], ids=["tree", "block"])
def test_sampled_trees_and_block_verification_are_exact_on_a_real_draft(narrow, tmp_path, how):
    sampling = Sampling(0.9, top_k=4)
    draft = tiny.trained(narrow, Eagle3Recipe(vocab_size=5), sampling=sampling, max_steps=3).drafter
    assert fit(narrow, tiny.reloaded(draft, tmp_path, narrow), sampling, **how) > 1e-3


@pytest.mark.parametrize("sampling", [tiny.GREEDY, Sampling(0.7)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("name", tiny.RECIPES)
def test_a_tree_needs_fewer_rounds_than_the_chain(target, saved_draft, name, sampling):
    draft = load_draft(saved_draft(name), target)
    prompts = list(enumerate(tiny.prompts(6, seed=1)))  # With one seed for all, their luck would not average out.
    chains, trees = (
        [decode(target, prompt, 20, Sampler(sampling, seed), draft, Shape(3, nodes=n)) for seed, prompt in prompts]
        for n in (0, 16)
    )
    assert sum(len(run.rounds) for run in trees) < sum(len(run.rounds) for run in chains)
    assert {max(run.proposed) for run in trees} == {16}


def test_after_a_tree_the_draft_gets_the_features_of_the_accepted_branch(target, saved_draft, monkeypatch):
    draft = load_draft(saved_draft("eagle3"), target)
    prompt = tiny.prompts(1, seed=1)[0]
    given = []
    drafting = type(draft.start([1, 3], torch.zeros(1, 3 * target.config.hidden_size)))
    commit = drafting.commit
    monkeypatch.setattr(drafting, "commit", lambda self, tokens, taps: (given.append(taps), commit(self, tokens, taps)))
    output = decode(target, prompt, 30, Sampler(tiny.GREEDY), draft, Shape(3, nodes=24)).output_ids
    tokens = torch.tensor([[*prompt, *output[:-1]]])
    plain = target.forward(target.caches.lend(tokens), tokens, [0], draft.feature_layers).taps[0, len(prompt) :]
    torch.testing.assert_close(torch.cat(given), plain, atol=1e-4, rtol=0)
