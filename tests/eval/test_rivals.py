"""A draft against the free alternatives and the incumbent, and the jobs of a sweep against each other."""

from pathlib import Path

import pytest

import draftsmith
from eval.report.verdict import explain_verdict, with_verdict
from tests import tiny


def judged(**rivals):
    def estimate(value, spread):
        return {"value": value, "low": value / spread, "high": value * spread}

    rows = {role: {"speedup": estimate(1.5, 1.1), "against_winner": estimate(*each)} for role, each in rivals.items()}
    report = {"draft": "d", "depth": 3, "prompts": 9, "min_confidence": 0, "speedup": estimate(2, 1.1)}
    return with_verdict(report | rows | {"findings": []}, None)


@pytest.mark.parametrize(
    ("against", "word", "sentence"),
    [
        ((0.8, 1.1), "yes", "Replace the incumbent: this draft ran at 1.25x (1.14 to 1.38)"),
        ((1.25, 1.1), "no", "Keep the incumbent"),
        ((0.95, 1.1), "inconclusive", "a tie"),
        ((0.99, 1.001), "inconclusive", "a tie"),
    ],
)
def test_the_incumbent_is_replaced_only_on_a_clear_gain(against, word, sentence):
    report = judged(incumbent=against)
    assert (report["replace"], sentence in explain_verdict(report)) == (word, True)


@pytest.mark.parametrize(("ours", "theirs"), [(0.9, 0.75), (0.75, 0.9)])
def test_no_draft_is_advised_if_neither_pays(ours, theirs):
    report = judged(incumbent=(theirs / ours, 1.01))
    for row, value in ((report, ours), (report["incumbent"], theirs)):
        row["speedup"] = {"value": value, "low": 0.99 * value, "high": 1.01 * value}
    report = with_verdict(report, None)
    assert (report["replace"], "Serve no draft" in explain_verdict(report)) == ("no", True)


@pytest.mark.parametrize(("against", "rank"), [((0.8, 1.1), None), ((0.95, 1.1), "as good"), ((1.3, 1.1), "better")])
def test_the_verdict_names_a_free_alternative_that_is_as_good(against, rank):
    text = explain_verdict(judged(lookup=(0.5, 1.1), sibling=against))
    assert (f"sibling needs no training and is {rank}" in text, "needs no training" in text) == (bool(rank),) * 2


def test_a_distilled_sibling_is_timed_against_the_untrained_one_and_the_incumbent(command, small_job, model):
    job = *small_job, "drafter=lm", f"drafter.model={model}", "run.dir=run"
    first = draftsmith.distill(*job)
    assert (first["sibling"]["draft"], "replace" in first) == (str(model), False)
    assert first["sibling"]["accept_length"] > 2.5  # It is the target itself.
    assert tiny.read("run/metrics.jsonl")[-1]["test/sibling/speedup"] == first["sibling"]["speedup"]["value"]

    second = draftsmith.distill(*job, "eval.incumbent=run/best")
    assert (second["replace"], second["incumbent"]["accept_length"]) == ("inconclusive", second["accept_length"])


def test_a_sweeps_jobs_go_by_their_overrides_and_end_in_one_table(command, small_job, capsys, caplog):
    with pytest.raises(SystemExit):
        command("distill", "--multirun", *small_job, "seed=1,2", "drafter.taps=[0,1,2],[0,1,9]")
    table = capsys.readouterr().out.partition("The sweep's jobs")[2]
    assert "Job 3 of the sweep: seed=2 drafter.taps=[0,1,2]" in caplog.text
    assert [table.count(f"seed={seed} drafter.taps=") for seed in (1, 2)] == [2, 2]
    assert (table.count("failed: "), table.rindex("[0,1,2]") < table.index("[0,1,9]")) == (2, True)

    command("eval", *small_job, "draft=runs/default-*", "run.dir=ranked")
    assert sorted(tiny.read("ranked/report.json")["names"].values()) == ["seed=1", "seed=2"]
    assert "<td>seed=1</td>" in Path("ranked/report.html").read_text()
