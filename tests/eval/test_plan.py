"""The plan, on a clock that only the models move."""

from pathlib import Path

import pytest

from conf.compose import compose_config
from distill import Document
from eval.inputs import Inputs
from tests import tiny
from tests.tiny import read
from train.timing import step_cost


def test_a_plan_covers_every_family_and_the_run_that_follows_it(command, small_job, prices, capsys):
    command("plan", *small_job, "plan.max_batch=8", "run.dir=run")
    plan = read("run/plan.json")
    shown = capsys.readouterr().out
    evens = {row["drafter"]: row["break_even"] for row in plan["drafts"] if row["depth"] == 3}
    assert evens.keys() == {"eagle3", "dflash", "dflash2", "dspark", "dspine", "lm"}
    assert 1 < evens["dflash"] < evens["lm"]
    assert {(row["batch"], row["width"]) for row in plan["passes"]} == {
        (b, w) for b in (1, 2, 4, 8) for w in (1, 3, 4, 16)
    }
    assert all(words in shown for words in ("Break-even", "stops paying", "Time:", "Memory:", "Disk:"))
    assert "Warning" not in shown
    assert plan["fits"]
    assert plan["stages"]["training"]["hours"] == plan["run"]["seconds"]["training"] / 3600 > 0

    command("distill", *small_job, "run.dir=run")
    features = sum(path.stat().st_size for path in Path("runs/cache/features-v1").rglob("*.safetensors"))
    assert plan["recipe"] == {key: each["value"] for key, each in read("run/settings.json")["derived"].items()} != {}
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
        "replies.per_prompt=3",
        "replies.max_new_tokens=2",
    )
    assert read("p/plan.json")["prompt_tokens"] == 5
    assert (read("p/plan.json")["reply_tokens"], read("p/plan.json")["run"]["disk_bytes"]["replies"]) == (
        8,
        3 * 1000 * 2 * 4,
    )


@pytest.mark.parametrize("price", [0.1, 2.0])
def test_the_main_job_plans_first_and_warns_when_nothing_could_pay(command, small_job, prices, caplog, price):
    prices["Eagle3"] = price
    command("distill", *small_job)
    assert caplog.text.index("Plan:") < caplog.text.index("Replies:")
    assert ("No accept length could pay" in caplog.text) == (price > 1)


def test_the_plan_scales_a_micro_batch_to_the_batch(target, prices):
    """A step of one micro-batch is timed, and each further one costs what the clock charges for a pass."""
    prices["Target"] = 0
    document = Document(tiny.prompts(1)[0], (5, 6, 7))
    seconds = {}
    for size in (1, 5):
        overrides = [f"train.batch_size={size}", "train.micro_batch_tokens=1", "runtime.training_precision=fp32"]
        config = compose_config([f"target.model={target.pretrained.name}", *overrides], {})
        seconds[size] = step_cost(Inputs(config, loaded=target), [document]).seconds
    assert seconds[5] == pytest.approx(5 * seconds[1], rel=0.01)
