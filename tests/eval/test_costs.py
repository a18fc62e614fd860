"""The cost model's arithmetic, and its timing on a clock that only the models move."""

from dataclasses import replace

import numpy as np
import pytest

from distill import Document
from distill.drafters import Shape, load_draft
from eval.costs import RoundCosts, loop_costs
from eval.decode import Decoded
from eval.measure import Bench
from eval.replay import Round
from eval.select import Candidate, Comparison
from eval.stats import accept_length, speedup
from tests import tiny

COSTS = RoundCosts(plain=10.0, rounds={3: 15.0}, plain_prefill=100.0, prefill=120.0, drafting={3: 3.0})


def test_the_speedup_includes_the_prefill():
    assert COSTS.speedup(3, accept_length=3, reply_tokens=101) == pytest.approx(1100 / 620)


@pytest.mark.parametrize("min_confidence", [0, 0.05, 0.25, 0.9])
@pytest.mark.parametrize("seconds", [15, 30])
def test_the_speedup_is_one_at_the_break_even(min_confidence, seconds):
    costs = replace(COSTS, rounds={3: seconds}, min_confidence=min_confidence)
    even = costs.break_even(3, reply_tokens=101)
    assert costs.speedup(3, even, reply_tokens=101) == pytest.approx(1)
    assert all(costs.speedup(3, less, reply_tokens=101) < 1 for less in np.linspace(1, even - 1e-6, 20))


def test_a_draft_may_never_break_even_or_always():
    assert replace(COSTS, rounds={3: 40.0}).break_even(3, reply_tokens=101) is None
    assert replace(COSTS, prefill=2000.0).break_even(3, reply_tokens=101) is None
    assert replace(COSTS, rounds={3: 9.0}).break_even(3, reply_tokens=101) == 1


def test_a_chain_that_is_cut_costs_less_the_less_is_accepted():
    cut = replace(COSTS, min_confidence=0.25)
    # At these accept lengths it proposes 1, 2 and 3 tokens.
    assert [cut.mean_round(3, length) for length in (1.25, 1.75, 4)] == pytest.approx([10 + 5 / 3, 10 + 10 / 3, 15])
    assert replace(cut, parallel=True).mean_round(3, 1.25) == pytest.approx(10 + 3 + 2 / 3)


def test_counted_rounds_cost_what_they_propose():
    tree = Shape(3, nodes=8)
    costs = RoundCosts(plain=1.0, rounds={1: 1.5, 3: 2.0}, plain_prefill=2.0, prefill=3.0, trees={tree: 2.5})
    assert costs.counted_speedup([[Round(3, 4), Round(2, 1, is_cut=True)]]) == (2 + 5) / (3 + 2 + 1.75 + 0.25)
    assert costs.counted_speedup([[Round(8, 4)]], tree) == (2 + 4) / (3 + 2.5)
    assert costs.counted_speedup([[Round(3, 2)] * 5]) == costs.speedup(3, accept_length=2, reply_tokens=11)


def test_speculation_stops_paying_where_wide_passes_stop_being_free():
    passes = {batch: {width: max(10, batch * width) for width in (1, 4)} for batch in (1, 2, 4, 8, 16)}
    assert [COSTS.stops_paying(3, length, passes) for length in (1.2, 2, 4, 9)] == [1, 4, 8, None]
    assert [replace(COSTS, parallel=each).stops_paying(3, 2.3, passes) for each in (False, True)] == [8, 4]


def test_fed_the_true_accept_length_the_forecast_is_what_decoding_measures(target, model):
    bench = Bench(target, tiny.GREEDY, 41)
    draft = load_draft(str(model), target)
    prompt = tiny.prompts(1)[0]
    runs = bench.time({"plain": bench.decoder(), "drafted": bench.decoder(draft, 3)}, [prompt], "")
    costs = loop_costs(bench, draft, [3], Document(prompt, tuple(runs["plain"][0].output_ids)), repeats=3)
    forecast = costs.speedup(3, accept_length(runs["drafted"]), reply_tokens=41)
    assert forecast == pytest.approx(speedup(runs["plain"], runs["drafted"]).value, rel=0.01)


@pytest.mark.in_full
@pytest.mark.parametrize(("row", "winner"), [(0.02, (2, 6)), (0.1, (5, 0)), (0.5, (2, 0))])
def test_selection_goes_by_rounds_times_their_cost_on_a_machine_that_stalls(
    target, saved_draft, monkeypatch, row, winner
):
    rng = np.random.default_rng(0)

    def timed(_, call):
        call()
        shape = call.args[0]
        if not isinstance(shape, Shape):  # The draft's prefill.
            return 0.0
        verified = 3 * shape.nodes if shape.nodes else shape.depth
        return (1 + row * verified) * (20 if rng.random() < 0.1 else 1)

    def replies(shape, emitted):
        rounds = [emitted] * (600 // emitted)
        seconds = 9 if shape == winner else 1  # The wall time favours the others.
        return [Decoded([1], [0] * 601, rounds, proposed=[max(shape)] * len(rounds), seconds=seconds)] * 3

    monkeypatch.setattr("eval.costs.time_call", timed)
    emitted = {(2, 0): 3, (5, 0): 4, (2, 6): 5}
    runs = {Candidate("a", *shape): replies(shape, count) for shape, count in emitted.items()}
    draft = load_draft(saved_draft("eagle3"), target)
    ranked = Comparison(replies((0, 0), 1), runs).rank_by_round_costs(Bench(target, tiny.GREEDY, 12), draft)
    assert ranked.winner == Candidate("a", *winner)
    expected = [3 / (1 + 2 * row), 4 / (1 + 5 * row), 5 / (1 + 18 * row)]
    assert [each["steady"] for each in ranked.table()] == pytest.approx(expected, rel=1e-3)
