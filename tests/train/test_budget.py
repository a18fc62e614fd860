"""run.minutes, on a clock that only the job's own work moves."""

from types import SimpleNamespace

import pytest

import draftsmith
from conf.compose import compose_config
from conf.runs import run_folder
from distill.data import Data, Splits
from distill.run import RunFolder
from eval.measure import Bench
from tests import jobs, tiny
from train import budget
from train.data.replies import ReplyMeter
from train.forecast import Rates, fit_evaluation
from train.step import Trainer

FORECAST = Rates(writing=1.0, reading=0.0, step=4.0, plain=4.0, drafted=2.0)


@pytest.fixture
def clock(monkeypatch):
    """Replies and steps cost what the test sets, whatever was forecast."""
    clock = SimpleNamespace(now=0.0, writing=1.0, step=4.0)
    add = ReplyMeter.add
    step = Trainer.step
    decoder = Bench.decoder

    def spend(seconds):
        clock.now += seconds
        return {"train/step_seconds": seconds}

    def timed(bench, draft=None, *shape):
        run = decoder(bench, draft, *shape)
        cost = (FORECAST.drafted if draft else FORECAST.plain) / bench.max_new_tokens
        return lambda prompt, tokens, prefix: spend(cost * tokens) and run(prompt, tokens, prefix)

    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(budget, "job_rates", lambda *_: FORECAST)
    monkeypatch.setattr(ReplyMeter, "add", lambda *given, **named: spend(clock.writing) and add(*given, **named))
    monkeypatch.setattr(Trainer, "step", lambda *given: step(*given) | spend(clock.step))
    monkeypatch.setattr(Bench, "decoder", timed)
    return clock


@pytest.fixture
def timed_job(model, tmp_path, command):
    data = tiny.write_prompts(tmp_path / "prompts.jsonl", 600)
    sizes = "run.minutes=8 run.dir=run eval.max_new_tokens=40 eval.depths=[2] train.epochs=2 runtime.device=cpu"
    return [f"target.model={model}", f"data.path={data}", "train.batch_size=8", *sizes.split()]


@pytest.mark.parametrize(("writing", "step"), [(1.0, 4.0), (2.5, 4.0), (0.2, 7.0)])
def test_the_job_ends_on_time_and_uses_every_reply_though_the_forecast_is_wrong(timed_job, clock, writing, step):
    clock.writing = writing
    clock.step = step
    report = draftsmith.distill(*timed_job)
    replies = tiny.read("run/data.json")["used"]["training"]
    steps = tiny.read("run/selection.json")["steps"]
    assert clock.now == pytest.approx(8 * 60, rel=0.1)
    assert 1 < 8 * steps / replies < 2.6
    assert 4 <= report["prompts"] < 30


def test_a_resumed_job_keeps_its_sizes_and_its_clock(timed_job, clock, command):
    jobs.interrupt(command, 20, "distill", *timed_job, "train.save_minutes=0", "eval.limit=5")
    before = tiny.read("run/budget.json")["sizes"]
    report = draftsmith.distill(*timed_job, "eval.limit=5")
    after = tiny.read("run/budget.json")["sizes"]
    assert (after | {"spent": 0}, report["prompts"]) == (before | {"spent": 0}, 5)
    assert after["spent"] == clock.now == pytest.approx(8 * 60, rel=0.1)


def test_an_engines_fixed_time_does_not_shrink_the_evaluation(caplog):
    config = compose_config(["run.minutes=60"])
    alone, beside = (fit_evaluation(config, FORECAST, lambda _, seconds=seconds: seconds) for seconds in (0, 1000))
    assert (beside, beside.eval.limit > 4) == (alone, True)
    assert "the engine needs at least 17 of the 60 minutes" in caplog.text


def test_a_job_after_prepare_allows_for_the_engine(tmp_path, clock):
    data = Data(Splits(selection=[None] * 32, test=[None] * 100), {})
    config = compose_config(["run.minutes=60"])
    with budget.Budget(config, RunFolder(tmp_path)) as first:
        first.size_evaluation(SimpleNamespace(inputs=None, extra_seconds=lambda _: 0), data, [])
        assert first.first_prompts(FORECAST, 50) == 50
    with budget.Budget(config, RunFolder(tmp_path)) as second:
        second.size_evaluation(SimpleNamespace(inputs=None, extra_seconds=lambda _: 600), data, [])
    assert second.sizes.prompts == 50
    assert first.train_config().minutes - second.train_config().minutes == pytest.approx(10, abs=0.1)


def test_the_budget_identifies_a_run():
    assert len({run_folder(compose_config([f"run.minutes={minutes}"])) for minutes in ("null", 5, 6)}) == 3
    with pytest.raises(draftsmith.UserError, match=r"Unset train\.minutes"):
        compose_config(["run.minutes=5", "train.minutes=1"])


def test_a_plan_fits_the_budget_and_without_one_warns_of_unused_replies(timed_job, capsys):
    planned = *timed_job, "plan.max_batch=1", "plan.prompts=100000000"
    run = draftsmith.plan(*planned)["run"]
    assert sum(run["seconds"].values()) == pytest.approx(8 * 60, rel=0.02)
    assert 8 * run["steps"] == pytest.approx(2 * run["prompts"], rel=0.02)
    assert "before it has used" not in capsys.readouterr().out
    draftsmith.plan(*planned, "run.minutes=null", "train.minutes=1")
    assert "before it has used 100% of the replies" in capsys.readouterr().out


def test_two_ranks_agree_on_the_sizes(timed_job):
    assert jobs.run(2, "distill", *timed_job, "run.minutes=0.1", "eval.max_new_tokens=8").codes == [0, 0]
    summary = tiny.read("run/data.json")
    assert tiny.read("run/budget.json")["sizes"]["prompts"] == summary["used"]["training"] + summary["variants"]
