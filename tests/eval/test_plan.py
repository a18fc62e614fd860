"""The plan's arithmetic, on a clock that only the models move."""

from dataclasses import replace
from pathlib import Path

import pytest

from distill.batch import Document
from distill.drafters.loading import load_draft
from eval.costs import RoundCost, round_costs, stops_paying
from eval.measure import Bench
from eval.stats import accept_length, speedup
from tests import tiny
from tests.tiny import read
from train.step import Trainer

COST = RoundCost(depth=3, round=15.0, draft=3.0, start=20.0, plain=10.0, prefill=100.0, reply_tokens=101)


def test_the_speedup_is_one_at_the_break_even():
    assert COST.speedup(3) == pytest.approx(1100 / 620)
    assert COST.speedup(COST.break_even) == pytest.approx(1, abs=0.01)
    assert replace(COST, round=40.0).break_even is None


def test_a_chain_that_is_cut_costs_less_the_less_is_accepted():
    cut = replace(COST, min_confidence=0.25)
    assert [cut.drafted(length) for length in (1.25, 1.75, 4)] == [1, 2, 3]
    assert cut.parts(1.75) == pytest.approx((2, 10 + 2 * 2 / 3))


def test_speculation_stops_paying_where_wide_passes_stop_being_free():
    passes = {batch: {width: max(10, batch * width) for width in (1, 4)} for batch in (1, 2, 4, 8, 16)}
    assert [stops_paying(COST, length, passes) for length in (1.2, 2, 4, 9)] == [1, 4, 8, None]
    assert [stops_paying(replace(COST, parallel=parallel), 2.3, passes) for parallel in (False, True)] == [8, 4]


def test_fed_the_true_accept_length_the_forecast_is_what_decoding_measures(target, model, prices):
    bench = Bench(target, tiny.GREEDY, 41)
    draft = load_draft(str(model), target)
    prompt = tiny.prompts(1)[0]
    runs = bench.time({depth: bench.decoder(draft if depth else None, depth) for depth in (0, 3)}, [prompt], "")
    (cost,) = round_costs(bench, draft, [3], Document(prompt, tuple(runs[0][0].output_ids)), 3)
    assert cost.speedup(accept_length(runs[3])) == pytest.approx(speedup(runs[0], runs[3]).value, rel=0.01)


def test_a_plan_covers_every_family_and_the_run_that_follows_it(command, small_job, prices, capsys):
    command("plan", *small_job, "plan.max_batch=8", "run.dir=run")
    plan = read("run/plan.json")
    shown = capsys.readouterr().out
    evens = {row["drafter"]: row["break_even"] for row in plan["drafts"] if row["depth"] == 3}
    assert evens.keys() == {"eagle3", "dflash", "dflash2", "dspark", "lm"}
    assert 1 < evens["dflash"] < evens["lm"]
    assert {(row["batch"], row["width"]) for row in plan["passes"]} == {
        (b, w) for b in (1, 2, 4, 8) for w in (1, 3, 4, 16)
    }
    assert all(words in shown for words in ("Break-even", "stops paying", "Time:", "Memory:", "Disk:"))
    assert "Warning" not in shown

    command("distill", *small_job, "run.dir=run")
    features = sum(path.stat().st_size for path in Path("runs/cache/features-v1").rglob("*.safetensors"))
    assert (plan["run"]["prompts"], plan["run"]["steps"]) == (12, 6)
    assert plan["run"]["disk_bytes"]["features"] == pytest.approx(features, rel=0.25)


def test_one_prompt_is_enough_for_a_plan(command, model):
    Path("one.txt").write_text("w5 w6")
    command(
        "plan",
        f"target.model={model}",
        "eval.path=one.txt",
        "eval.max_new_tokens=8",
        "plan.max_batch=1",
        "run.dir=p",
        "plan.prompts=1000",
        "replies.max_new_tokens=2",
    )
    assert read("p/plan.json")["prompt_tokens"] == 5
    assert (read("p/plan.json")["reply_tokens"], read("p/plan.json")["run"]["disk_bytes"]["replies"]) == (
        8,
        1000 * 2 * 4,
    )


@pytest.mark.parametrize("price", [0.1, 2.0])
def test_the_main_job_plans_first_and_warns_when_nothing_could_pay(command, small_job, prices, caplog, price):
    prices["Eagle3"] = price
    command("distill", *small_job)
    assert caplog.text.index("Plan:") < caplog.text.index("Replies:")
    assert ("No accept length could pay" in caplog.text) == (price > 1)


def test_the_plan_times_the_real_step_and_scales_a_micro_batch_to_the_batch(command, small_job, prices, monkeypatch):
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda *arguments: step(*arguments) | {"train/step_seconds": 100.0})
    monkeypatch.setattr("train.forecast.timed", lambda target, call: (call(), 10.0)[1])
    monkeypatch.setattr("eval.plan.REPEATS", 1)
    command("plan", *small_job, "plan.max_batch=1", "train.batch_size=5", "train.micro_batch_tokens=1", "run.dir=run")
    assert read("run/plan.json")["run"]["seconds"]["training"] == 6 * (100 + 4 * 10)
