from dataclasses import replace

import numpy as np
import pytest

from distill.drafters import load_draft
from distill.drafters.lookup import Lookup
from distill.runtime.graphs import Graphs
from eval.decode import Decoded
from eval.measure import Bench
from eval.report.verdict import verdict
from eval.select import Candidate, Comparison, Lineup, compare
from eval.stats import Estimate, accept_length, decode_only_speedup, paired_ratio, speedup
from tests import tiny


def run(seconds, rounds, prefill=0.0):
    return Decoded([1], [0] * (sum(rounds) + 1), rounds, seconds=seconds, prefill_seconds=prefill)


def test_accept_length_is_pooled_over_rounds_and_counts_the_targets_token():
    assert accept_length([run(1, [1, 3]), run(1, [5])]) == 3.0
    assert accept_length([run(1, [])]) == 1.0


def test_speedup_is_per_token_and_includes_the_prefill():
    baseline = [run(10, [1] * 9, prefill=1)]
    drafted = [run(10, [19], prefill=5)]
    assert speedup(baseline, drafted) == Estimate(pytest.approx(2.0))
    assert decode_only_speedup(baseline, drafted).value == pytest.approx(19 / 5)


@pytest.mark.parametrize("prompts", [3, 12, 48])
def test_the_interval_covers_the_truth_about_95_times_in_100(prompts):
    rng = np.random.default_rng(0)
    covered = 0
    for _ in range(1000):
        tokens = rng.integers(40, 129, prompts)
        seconds = tokens * rng.lognormal(0, 0.2, prompts) * rng.lognormal(0, 0.1, (2, prompts))
        estimate = paired_ratio(np.c_[2 * seconds[0], tokens], np.c_[seconds[1], tokens])
        covered += estimate.low < 2 < estimate.high
    assert 925 <= covered <= 975


def test_the_verdict_follows_the_interval():
    estimates = Estimate(1.2, 1.1, 1.3), Estimate(1.2, 0.9, 1.5), Estimate(0.8, 0.7, 0.9), Estimate(3.0)
    assert [verdict(estimate) for estimate in estimates] == ["ship", "inconclusive", "do_not_ship", "inconclusive"]


@pytest.mark.parametrize(
    ("seconds", "depth", "winner"),
    [([5.9, 6.0, 6.1], 5, "a"), ([4.6, 5.1, 5.6], 5, "b"), ([3, 6, 12], 5, "a"), ([4.6, 5.1, 5.6], 7, "a")],
)
def test_the_fastest_wins_and_accept_length_breaks_a_tie_only_at_one_depth(seconds, depth, winner):
    fast = [run(5, [2] * 6)] * 3
    accepted = [run(each, [4] * 3) for each in seconds]
    comparison = Comparison([run(10, [1] * 12)] * 3, {Candidate("a", 5): fast, Candidate("b", depth): accepted})
    assert comparison.winner.draft == winner


def test_a_pair_replaces_its_drafts_chains_but_not_its_trees_and_may_go_deeper(target, saved_draft):
    draft = load_draft(saved_draft("eagle3"), target)
    rival = Candidate("r", 1)
    lineup = Lineup(
        drafts={"a": draft},
        depths=[2, 3],
        nodes=[0, 6],
        lookup=True,
        lookup_depth=5,
        pairs={"a": Lookup()},
        rivals={"incumbent": {rival: draft}},
    )
    comparison = compare(Bench(target, tiny.GREEDY, 8), lineup, tiny.prompts(1), "")
    assert [(each.depth, each.nodes) for each in comparison.runs] == [(2, 0), (5, 0), (2, 6), (3, 6)]
    assert [(each.depth, each.nodes) for each in comparison.alone.runs] == [(2, 0), (3, 0), (2, 6), (3, 6)]
    assert comparison.runs[Candidate("a", 2)][0].proposed != comparison.alone.runs[Candidate("a", 2)][0].proposed
    assert comparison.lookup_row()["depth"] == 5
    assert comparison.rival_rows()["incumbent"]["draft"] == "r"
    assert replace(comparison, steady=dict(zip(comparison.runs, [2, 1, 1, 1], strict=True))).alone_row()["draft"] == "a"
    assert replace(comparison, steady=dict(zip(comparison.runs, [1, 1, 2, 1], strict=True))).alone_row() is None


def test_arms_are_warmed_up_interleaved_and_rotated(target):
    calls = []
    decoders = {
        name: lambda prompt, tokens, _, name=name: calls.append(f"{name}{prompt[0]}:{tokens}") or run(1, [])
        for name in "ab"
    }
    Bench(target, tiny.GREEDY, 50).time(decoders, [(1,), (2,)], "")
    assert calls == ["a1:10", "b1:10", "a1:50", "b1:50", "b2:50", "a2:50"]


def test_a_run_that_recorded_a_cuda_graph_is_timed_again(target, monkeypatch):
    calls = []

    def decoder(prompt, tokens, prefix):
        calls.append(tokens)
        monkeypatch.setattr(Graphs, "recordings", Graphs.recordings + (len(calls) == 2))
        return run(len(calls), [])

    assert Bench(target, tiny.GREEDY, 50).time({"a": decoder}, [(1,)], "")["a"][0].seconds == 3
