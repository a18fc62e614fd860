"""A draft together with prompt lookup. Its exactness when sampling is tested with the other decoders."""

import math
import random
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import draftsmith
from distill import Sampler, shared_length
from distill.drafters import Shape, load_draft
from distill.drafters.eagle3 import Eagle3Recipe
from eval.costs import RoundCost
from eval.decode import decode
from eval.measure import Bench
from eval.with_lookup import with_lookup
from eval.with_lookup.chances import PRIOR, Chances, fit, joint_options
from eval.with_lookup.matches import Match, Matches
from eval.with_lookup.pair import WithLookup
from eval.with_lookup.prices import Prices
from tests import tiny

FREE = Prices(1e-4, 1e-4, 1e-4)
texts = st.lists(st.integers(0, 2), max_size=12)


@given(texts.filter(len), texts, texts)
def test_the_matches_are_those_of_a_plain_search_whatever_was_taken_back(prompt, tried, reply):
    matches = Matches(prompt)
    text = prompt + reply
    for token in tried:
        matches.append(token)
    matches.settle(reply)
    longest = {}
    for place in range(1, len(text)):
        if length := shared_length(text[:place][::-1], text[::-1]):
            longest[text[place]] = max(longest.get(text[place], (0, 0)), (length, place))
    found = {token: (match.length, len(text) - match.distance) for token, match in matches.candidates().items()}
    assert found == longest


def test_the_fit_recovers_the_weights_that_made_the_data():
    rng = random.Random(0)
    truth = Chances({"odds": 1.2, "length": 0.3})
    examples = []
    for _ in range(3000):
        q = {0: rng.uniform(0.2, 0.8), 1: rng.uniform(0, 0.19)}
        options = joint_options({1: Match(rng.randint(1, 9), 1, 1.0, 50)}, q, 0)
        chances = truth.of(options)
        examples.append((options, rng.choices([0, 1, 2], [*chances, 1 - chances.sum()])[0]))
    weights = fit(examples)
    assert (weights["odds"], weights["length"]) == pytest.approx((1.2, 0.3), abs=0.15)
    assert fit([]) == PRIOR


@pytest.mark.parametrize("costs", [FREE, Prices(0.1, 0.1, 0.01)], ids=["free", "costly"])
def test_greedy_output_is_the_targets_with_every_family(target, model, recipe, tmp_path, costs):
    draft = tiny.reloaded(tiny.trained(target, recipe).drafter, tmp_path, target)
    prompt = tiny.prompts(1)[0] * 2
    result = decode(target, prompt, 40, Sampler(tiny.GREEDY), WithLookup(draft, costs, {}), Shape(4))
    assert result.output_ids == decode(target, prompt, 40, Sampler(tiny.GREEDY)).output_ids
    assert max(result.proposed) > 0


def test_a_perfect_draft_still_fills_every_round(target, model):
    pair = WithLookup(load_draft(str(model), target), Prices(0, 0, 0), {"favourite": 4, "bias": 4, "match": -4})
    assert decode(target, tiny.prompts(1)[0], 21, Sampler(tiny.GREEDY), pair, Shape(4)).rounds == [5] * 4


@pytest.fixture
def lost(target, tmp_path):
    """An untrained draft of two tokens, and a count of its passes."""
    draft = tiny.reloaded(tiny.trainer(target, Eagle3Recipe(vocab_size=2)).drafter, tmp_path, target)
    logits = draft.logits
    draft.passes = []
    draft.logits = lambda *inputs: draft.passes.append(1) or logits(*inputs)
    return draft


def test_lookup_supplies_tokens_outside_the_drafts_vocabulary(lost):
    text = [token for token in range(10, 30) if token not in lost.vocabulary]
    tokens = [*text, *text[:8]]
    # As calibration would have it: a draft of two tokens is sure of itself, and that means nothing.
    state = WithLookup(lost, FREE, {"odds": 0, "unknown": 0}).start(
        tokens, lost.embedding.new_ones(len(tokens) - 1, 96)
    )
    assert state.propose(Shape(5), Sampler(tiny.GREEDY)).tokens.tolist() == text[8:13]


def test_a_lost_draft_is_seldom_run_unless_it_is_free(target, lost):
    passes = []
    for costs in (FREE, Prices(0.15, 0.1, 0.02)):
        lost.passes.clear()
        result = decode(target, tiny.prompts(1)[0], 150, Sampler(tiny.GREEDY), WithLookup(lost, costs, {}), Shape(7))
        passes.append(len(lost.passes) / len(result.rounds))
    assert passes[1] < 1 < 2 < passes[0]


def test_a_chain_is_shorter_where_a_long_context_makes_verifying_dear(target, lost, tmp_path, monkeypatch):
    attended = [0.0]
    forward = target.forward
    clock = type(target.runtime).clock

    def attending(cache, tokens, start, *others, **options):
        attended[0] += tokens.numel() * max(0, start[0] - 200) * 1e-4
        return forward(cache, tokens, start, *others, **options)

    monkeypatch.setattr(target, "forward", attending)
    monkeypatch.setattr(type(target.runtime), "clock", lambda runtime: clock(runtime) + attended[0])
    pair = with_lookup(Bench(target, tiny.GREEDY, 8), str(tmp_path), lost, 5)
    pair.weights = {"odds": 0, "unknown": 0}
    text = [token for token in range(10, 30) if token not in lost.vocabulary]

    def proposed(padding):
        tokens = [*[5] * padding, *text, *text[:3]]
        state = pair.start(tokens, lost.embedding.new_ones(len(tokens) - 1, 96))
        return len(state.propose(Shape(5), Sampler(tiny.GREEDY)).tokens)

    assert proposed(0) == 5
    assert proposed(target.pretrained.context_length - 40) < 3


def test_the_weights_adapt_to_a_reply_on_which_the_draft_is_wrong():
    chances = Chances({})
    options = joint_options({}, {5: 0.9}, 0)
    before = chances.of(options)[0]
    for _ in range(10):
        chances.learn(options, 6)
    assert chances.of(options)[0] < before / 1.5


def test_a_calibration_is_set_aside_off_its_domain_and_returns_on_it():
    chances = Chances({"bias": 2, "favourite": 2})
    options = joint_options({}, {5: 0.5}, 0)
    assert chances.of(options)[0] > 0.9
    for token in [6, 6, 5, 6]:
        chances.learn(options, token)
    assert chances.of(options)[0] < 0.5
    for _ in range(20):
        chances.learn(options, 5)
    assert chances.of(options)[0] > 0.9


def test_the_job_calibrates_the_draft_and_reports_it_alone_too(command, small_job, capsys):
    command("distill", *small_job, "run.dir=run")
    alone = tiny.read("run/report.json")
    weights = tiny.read("run/best/draftsmith.json")["lookup_weights"]
    assert "alone" not in alone
    assert weights.keys() == PRIOR.keys()
    assert not np.allclose(list(weights.values()), list(PRIOR.values()))

    command("distill", *small_job, "run.dir=run", "eval.with_lookup=true")
    report = tiny.read("run/report.json")
    assert report["alone"]["accept_length"] == alone["accept_length"]
    assert report["identical_outputs"] == report["prompts"]
    assert report["with_lookup"]["calibrated"]
    assert all(0 < report["with_lookup"]["costs"][part] < math.inf for part in ("first", "later", "width"))
    assert "Without lookup" in capsys.readouterr().out
    assert "with lookup |" in (Path("run/best/README.md")).read_text()

    pair = draftsmith.load("run", with_lookup=True)
    assert pair.draft.weights == weights
    assert pair.generate("w4 w5", 9).output_ids == draftsmith.load("run").generate("w4 w5", 9).output_ids


def test_the_pair_may_go_deeper_than_the_chain_that_was_selected(command, small_job, monkeypatch):
    monkeypatch.setattr("eval.select.steady_speedups", lambda bench, draft, runs: [1 / depth for depth, *_ in runs])
    command("distill", *small_job, "run.dir=run", "eval.with_lookup=true", "eval.depths=[2,5]")
    report = tiny.read("run/report.json")
    assert (report["depth"], report["alone"]["depth"]) == (5, 2)
    assert "Serving at depth 2" in Path("run/best/README.md").read_text()
    assert [draftsmith.load("run", with_lookup=True, **given).depth for given in ({}, {"depth": 2})] == [7, 2]


def test_trees_compete_with_the_pairs_chains(command, small_job):
    command("distill", *small_job, "run.dir=run", "run.test=false")
    shapes = "eval.with_lookup=true", "eval.depths=[2,3]", "eval.tree_nodes=[6]"
    command("eval", *small_job, "draft=run/best", "run.dir=again", *shapes)
    report = tiny.read("again/report.json")
    assert [(row["depth"], row["nodes"]) for row in report["test"]] == [(2, 0), (3, 0), (2, 6), (3, 6)]
    assert ("alone" in report) == (report["nodes"] == 0)


@pytest.mark.parametrize(("parallel", "drafting"), [(False, (0.2, 0.1)), (True, (0.6, 0.002))])
def test_a_block_costs_all_at_once_and_only_the_pass_grows(target, lost, tmp_path, monkeypatch, parallel, drafting):
    rounds = [RoundCost(n, 1.1 + 0.3 * n, 0.1 + 0.1 * n, 0, 1, 0, 0, parallel) for n in (1, 5)]
    monkeypatch.setattr("eval.with_lookup.round_costs", lambda *_: rounds)
    # Of the 0.2 that a place costs, the pass has 0.05, which a long context doubles.
    monkeypatch.setattr("eval.with_lookup.pass_costs", lambda *args: {1: {1: 1, 6: 1.25 if args[-1] == 128 else 1.5}})
    costs = with_lookup(Bench(target, tiny.GREEDY, 8), str(tmp_path), lost, 5).costs
    assert (costs.first, costs.later) == drafting
    assert (costs.at(100).width, costs.at(5000).width) == (0.2, 0.25)
