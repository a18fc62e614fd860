"""The forecast for more prompts, and the probe that it rests on."""

from pathlib import Path

import pytest

from distill import UserError
from eval.stats import Estimate
from tests import jobs, tiny
from train.outlook import Curve, advise
from train.step import Trainer


def length(miss_rate):
    return sum((1 - miss_rate) ** place for place in range(8))


@pytest.mark.parametrize("exponent", [0.12, 0.3])
def test_a_sure_probe_gives_the_power_by_which_misses_fall(exponent):
    now = length(0.3)
    lead = now / length(0.3 * 8**exponent)
    curve = Curve(Estimate(now), depth=7)
    forecast = curve.with_probe(Estimate(lead, lead / 1.01, lead * 1.01), 1 / 8).at(10)
    true = length(0.3 / 10**exponent)

    assert forecast.low < true < forecast.high
    assert abs(forecast.value - true) < abs(curve.at(10).value - true) / 2
    assert forecast.high - forecast.low < curve.at(10).high - curve.at(10).low


@pytest.mark.parametrize("now", [1.0, 8.0])
def test_a_forecast_stays_within_what_a_chain_can_reach(now):
    forecast = Curve(Estimate(now), depth=7).with_probe(Estimate(0.9, 0.8, 1.0), 1 / 8).at(10)
    assert 1 <= forecast.low <= forecast.value <= forecast.high <= 8.01


@pytest.mark.parametrize(
    ("data", "steps", "start"),
    [((0.1, 10), (0.03, 5), "Buy data"), ((0.1, 10), (0.08, 5), "Buy steps"), ((0.01, 1), (0.01, 1), "Stop")],
)
def test_the_advice_goes_by_the_gain_for_a_minute(data, steps, start):
    assert advise(data, steps).startswith(start)


@pytest.fixture
def job(small_job):
    return ["distill", *small_job, "data.limit=24", "train.max_steps=96", "select.evaluations=1", "run.dir=run"]


@pytest.mark.in_full
def test_a_report_forecasts_from_a_probe_on_an_eighth_which_resumes_and_leaves_the_run_alone(command, job, monkeypatch):
    command(*job, "eval.outlook=false", "run.dir=plain")
    command(*job, "run.test=false")
    jobs.interrupt(command, 5, *job, "train.save_minutes=0")
    taken = []
    step = Trainer.step
    monkeypatch.setattr(Trainer, "step", lambda own, at: taken.append((at, len(own.corpus.documents))) or step(own, at))
    command(*job)
    report = tiny.read("run/report.json")
    values = [row["accept_length"]["value"] for row in report["outlook"]]

    assert taken == [(at, 3) for at in range(5, 12)]
    assert [row["scale"] for row in report["outlook"]] == [2, 4, 10]
    assert sorted([report["accept_length"], *values]) == [report["accept_length"], *values]
    assert 0 < report["outlook"][0]["minutes"] < report["outlook"][2]["minutes"]
    assert report["advice"] in Path("run/report.html").read_text()
    assert 'alt="Outlook"' in Path("run/report.html").read_text()
    assert jobs.result("run") == jobs.result("plain")
    assert (tiny.read("plain/report.json")["outlook"], Path("plain/probe").exists()) == ([], False)


def test_two_ranks_train_the_probe_and_forecast(command, job):
    assert jobs.run(2, *job).codes == [0, 0]
    assert (len(tiny.read("run/report.json")["outlook"]), Path("run/probe/config.json").exists()) == (3, True)


def test_a_probe_that_fails_does_not_cost_the_report(command, job, monkeypatch):
    command(*job, "run.test=false")

    def diverge(*_):
        raise UserError("The loss is not finite.")

    monkeypatch.setattr(Trainer, "step", diverge)
    command(*job)
    assert len(tiny.read("run/report.json")["outlook"]) == 3
