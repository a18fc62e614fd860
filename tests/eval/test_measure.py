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
    baseline, drafted = [run(10, [1] * 9, prefill=1)], [run(10, [19], prefill=5)]
    assert speedup(baseline, drafted) == Estimate(pytest.approx(2.0))
    assert decode_only_speedup(baseline, drafted).value == pytest.approx(19 / 5)


@pytest.mark.parametrize("prompts", [3, 12, 48])
def test_the_interval_covers_the_truth_about_95_times_in_100(prompts):
    rng, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        tokens = rng.integers(40, 129, prompts)
        seconds = tokens * rng.lognormal(0, 0.2, prompts) * rng.lognormal(0, 0.1, (2, prompts))
        estimate = paired_ratio(np.c_[2 * seconds[0], tokens], np.c_[seconds[1], tokens])
        covered += estimate.low < 2 < estimate.high
    assert 925 <= covered <= 975


def test_the_verdict_follows_the_interval():
    estimates = Estimate(1.2, 1.1, 1.3), Estimate(1.2, 0.9, 1.5), Estimate(0.8, 0.7, 0.9), Estimate(3.0)
    assert [verdict(estimate) for estimate in estimates] == ["ship", "inconclusive", "do_not_ship", "inconclusive"]


@pytest.mark.parametrize(("deep_seconds", "depth"), [([5.9, 6.0, 6.1], 2), ([4.6, 5.1, 5.6], 5), ([3, 6, 12], 2)])
def test_the_fastest_wins_unless_the_interval_cannot_tell(deep_seconds, depth):
    shallow, deep = [run(5, [2] * 6)] * 3, [run(seconds, [4] * 3) for seconds in deep_seconds]
    comparison = Comparison([run(10, [1] * 12)] * 3, {Candidate("a", 2): shallow, Candidate("a", 5): deep})
    assert comparison.winner.depth == depth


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
