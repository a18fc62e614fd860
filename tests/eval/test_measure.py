from dataclasses import replace

import numpy as np
import pytest

from distill.runtime.graphs import Graphs
from eval.decode import Decoded
from eval.measure import Bench
from eval.select import Candidate, Comparison
from eval.stats import Estimate, accept_length, decode_only_speedup, paired_ratio, speedup
from eval.verdict import verdict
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


@pytest.mark.in_full
@pytest.mark.parametrize(("row", "depth"), [(0.05, 5), (0.5, 2)])
def test_selection_goes_by_rounds_times_their_cost_on_a_machine_that_stalls(target, monkeypatch, row, depth):
    rng = np.random.default_rng(0)

    def timed(_, call):
        call()
        return (1 + row * call.args[0].depth) * (20 if rng.random() < 0.1 else 1)

    def replies(seconds, rounds, depth):
        return [replace(run(seconds, rounds), proposed=[depth] * len(rounds))] * 3

    monkeypatch.setattr("eval.costs.timed", timed)
    walls = (9, 1) if depth == 2 else (1, 9)  # They favour the other depth.
    runs = {Candidate("a", 2): replies(walls[0], [3] * 4, 2), Candidate("a", 5): replies(walls[1], [4] * 3, 5)}
    draft = tiny.trainer(target, tiny.RECIPES["eagle3"]).drafter.prepare_for_inference()
    steady = Comparison([run(10, [1] * 12)] * 3, runs).by_round_costs(Bench(target, tiny.GREEDY, 12), {"a": draft})
    assert steady.winner.depth == depth
    assert [each["steady"] for each in steady.table()] == pytest.approx([3 / (1 + 2 * row), 4 / (1 + 5 * row)])


def test_arms_are_warmed_up_interleaved_and_rotated(target):
    calls = []
    decoders = {
        name: lambda prompt, tokens, name=name: calls.append(f"{name}{prompt[0]}:{tokens}") or run(1, [])
        for name in "ab"
    }
    Bench(target, tiny.GREEDY, 50).time(decoders, [(1,), (2,)], "")
    assert calls == ["a1:10", "b1:10", "a1:50", "b1:50", "b2:50", "a2:50"]


def test_a_run_that_recorded_a_cuda_graph_is_timed_again(target, monkeypatch):
    calls = []

    def decoder(prompt, tokens):
        calls.append(tokens)
        monkeypatch.setattr(Graphs, "recordings", Graphs.recordings + (len(calls) == 2))
        return run(len(calls), [])

    assert Bench(target, tiny.GREEDY, 50).time({"a": decoder}, [(1,)], "")["a"][0].seconds == 3
