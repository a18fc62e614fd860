"""A draft together with prompt lookup. Its exactness when sampling is tested with the other decoders."""

import json
import math
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import draftsmith
from distill import Sampler, shared_length
from distill.data import Conversation, Data, Splits, Turn
from distill.drafters import Shape, load_draft
from distill.drafters.eagle3 import Eagle3Recipe
from eval.costs import RoundCosts
from eval.decode import decode
from eval.measure import Bench
from eval.with_lookup import calibrate, pair_with_lookup
from eval.with_lookup.chances import PRIOR, Chances, fit, joint_options
from eval.with_lookup.matches import Match, Matches
from eval.with_lookup.pair import WithLookup
from eval.with_lookup.prices import Prices, derive_prices
from tests import tiny
from train.stored.prompts import keep_data

FREE = Prices(1e-4, 1e-4, 1e-4)
SELECTION = tiny.prompts(3, seed=1)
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
        chances = truth.estimate(options)
        examples.append((options, rng.choices([0, 1, 2], [*chances, 1 - chances.sum()])[0]))
    weights = fit(examples)
    assert (weights["odds"], weights["length"]) == pytest.approx((1.2, 0.3), abs=0.15)
    assert fit([]) == PRIOR


@pytest.mark.parametrize("costs", [FREE, Prices(0.1, 0.1, 0.01)], ids=["free", "costly"])
@pytest.mark.parametrize("name", tiny.RECIPES)
def test_greedy_output_is_the_targets_with_every_family(target, saved_draft, name, costs):
    draft = load_draft(saved_draft(name), target)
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
    pair = WithLookup(lost, FREE, {"odds": 0, "unknown": 0})
    drafting = pair.start(tokens, lost.embedding.new_ones(len(tokens) - 1, 96))
    assert drafting.propose(Shape(5), Sampler(tiny.GREEDY)).tokens.tolist() == text[8:13]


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
    pair = pair_with_lookup(Bench(target, tiny.GREEDY, 8), str(tmp_path), lost, 5)
    pair.weights = {"odds": 0, "unknown": 0}
    text = [token for token in range(10, 30) if token not in lost.vocabulary]

    def proposed(padding):
        tokens = [*[5] * padding, *text, *text[:3]]
        drafting = pair.start(tokens, lost.embedding.new_ones(len(tokens) - 1, 96))
        return len(drafting.propose(Shape(5), Sampler(tiny.GREEDY)).tokens)

    assert proposed(0) == 5
    assert proposed(target.pretrained.context_length - 40) < 3


def test_the_weights_adapt_to_a_reply_on_which_the_draft_is_wrong():
    chances = Chances({})
    options = joint_options({}, {5: 0.9}, 0)
    before = chances.estimate(options)[0]
    for _ in range(10):
        chances.learn(options, 6)
    assert chances.estimate(options)[0] < before / 1.5


def test_a_calibration_is_set_aside_off_its_domain_and_returns_on_it():
    chances = Chances({"bias": 2, "favourite": 2})
    options = joint_options({}, {5: 0.5}, 0)
    assert chances.estimate(options)[0] > 0.9
    for token in [6, 6, 5, 6]:
        chances.learn(options, token)
    assert chances.estimate(options)[0] < 0.5
    for _ in range(20):
        chances.learn(options, 5)
    assert chances.estimate(options)[0] > 0.9


@pytest.fixture
def run(saved_draft, tmp_path):
    """A run's folder, with a draft that has no calibration and with its held-out prompts."""
    shutil.copytree(saved_draft("eagle3"), tmp_path / "run/best")
    splits = Splits(selection=list(map(conversation, SELECTION)), test=list(map(conversation, tiny.prompts(2, seed=2))))
    keep_data(tmp_path / "run", Data(splits, {}), "inputs")
    return tmp_path / "run"


def conversation(prompt):
    return Conversation(prompt, (Turn(prompt),))


def weights_of(bench, folder, **options):
    return pair_with_lookup(bench, str(folder), load_draft(str(folder), bench.target), 3, **options).weights


def test_a_draft_is_calibrated_on_its_runs_selection_prompts_except_those_under_test(target, run):
    bench = Bench(target, tiny.GREEDY, 12)
    weights = weights_of(bench, run)
    assert weights == calibrate(bench, str(run), SELECTION, 3)
    assert weights.keys() == PRIOR.keys()
    assert not np.allclose(list(weights.values()), list(PRIOR.values()))
    assert weights_of(bench, shutil.copytree(run / "best", run / "checkpoints/step-1")) == weights
    assert weights_of(bench, run, tested=SELECTION[1:]) == calibrate(bench, str(run), SELECTION[:1], 3) != weights
    assert weights_of(bench, run, tested=SELECTION) == {}


def test_a_stored_calibration_is_used_and_without_held_out_prompts_there_is_none(target, run):
    bench = Bench(target, tiny.GREEDY, 12)
    assert weights_of(bench, shutil.copytree(run / "best", run / "copy")) == {}
    (run / "copy/draftsmith.json").write_text(json.dumps({"lookup_weights": {"bias": 1.5}}))
    assert weights_of(bench, run / "copy") == {"bias": 1.5}
    (run / "prompts.json").write_text("{")
    assert weights_of(bench, run) == {}


def test_a_job_calibrates_only_when_it_is_asked_for_the_pair(command, small_job, capsys):
    command("distill", *small_job, "run.dir=run")
    alone = tiny.read("run/report.json")
    assert "alone" not in alone
    assert not tiny.read("run/best/draftsmith.json").get("lookup_weights")

    command("eval", "draft=run", "run.dir=again", "runtime.device=cpu", "eval.with_lookup=true", "eval.depths=[2]")
    assert tiny.read("again/report.json")["with_lookup"]["calibrated"]

    command("distill", *small_job, "run.dir=run", "eval.with_lookup=true")
    report = tiny.read("run/report.json")
    assert report["alone"]["accept_length"] == alone["accept_length"]
    assert report["with_lookup"]["calibrated"]
    assert all(0 < report["with_lookup"]["costs"][part] < math.inf for part in ("first", "later", "width"))
    assert "Without lookup" in capsys.readouterr().out
    assert "with lookup |" in Path("run/best/README.md").read_text()

    pair = draftsmith.load("run", with_lookup=True, max_new_tokens=12)
    assert pair.draft.weights.keys() == PRIOR.keys()
    assert pair.generate("w4 w5", 9).output_ids == draftsmith.load("run").generate("w4 w5", 9).output_ids


def test_a_job_with_the_pair_stores_its_calibration_and_goes_deeper_than_the_selected_chain(command, small_job, prices):
    prices["Eagle3"] = 1.0  # So the shorter chain is selected.
    command("distill", *small_job, "run.dir=run", "eval.with_lookup=true", "eval.depths=[2,5]")
    report = tiny.read("run/report.json")
    assert (report["depth"], report["alone"]["depth"]) == (5, 2)
    assert "Serving at depth 2" in Path("run/best/README.md").read_text()
    pairs = [draftsmith.load("run", with_lookup=True, **given) for given in ({}, {"depth": 2})]
    assert [pair.depth for pair in pairs] == [7, 2]
    assert pairs[0].draft.weights == tiny.read("run/best/draftsmith.json")["lookup_weights"]


@pytest.mark.parametrize(("parallel", "drafting"), [(False, (0.2, 0.1)), (True, (0.6, 0.002))])
def test_a_block_costs_all_at_once_and_verifying_costs_more_in_a_long_context(parallel, drafting):
    def costs(width):
        rounds = {depth: 1.1 + (0.1 + width) * depth for depth in (1, 5)}
        return RoundCosts(1, rounds, plain_prefill=0, prefill=0, drafting={1: 0.2, 5: 0.6}, parallel=parallel)

    found = derive_prices({128: costs(0.2), 2048: costs(0.25)}, 5)
    assert (found.first, found.later) == drafting
    assert [found.at_context(tokens).width for tokens in (100, 1088, 5000)] == pytest.approx([0.2, 0.225, 0.25])
