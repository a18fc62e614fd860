"""A run folder gives what earlier releases stored in the present format. tests/released runs those releases."""

from pathlib import Path

import pytest

from distill import Finding
from distill.run import RunFolder
from distill.run.origin import origin_of
from distill.run.upgrade import needs_measuring_again
from tests import tiny

SETTINGS = {"settings": {}, "weights": "", "config": {"eval.min_confidence": 0.2}}


@pytest.fixture
def run(tmp_path):
    run = RunFolder(tmp_path)
    run.write("settings.json", SETTINGS)
    return run


def test_a_run_that_stored_no_choices_is_marked_and_gets_the_declared_stop_tokens(run, target):
    assert run.settings()["splits_by_opening"]
    assert run.settings(target.pretrained)["stop_tokens"] == [tiny.STOP]
    run.write("settings.json", SETTINGS | {"given": [], "stop_tokens": [9]})
    assert not run.settings()["splits_by_opening"]
    assert run.settings(target.pretrained)["stop_tokens"] == [9]


def test_hiding_a_stored_secret_does_not_store_the_upgrade(run):
    tiny.write_rows(run.path / "settings.json", [SETTINGS | {"config": {"serve.args": "--api-key S3CRET"}}])
    with run.locked("distill"):
        stored = tiny.read(run.path / "settings.json")
    assert stored == {"format_version": 1} | SETTINGS | {"config": {"serve.args": "--api-key REDACTED"}}


def test_a_selection_and_its_draft_get_their_shape_from_the_run(run):
    run.write("selection.json", {"depth": 4})
    run.write("best/config.json", {})
    run.write("best/draftsmith.json", {})
    assert run.read("selection.json")["lookup_weights"] == {}
    assert origin_of(str(run.best))["selected"] == {"depth": 4, "nodes": 0, "min_confidence": 0.2}
    (run.path / "selection.json").unlink()
    assert "selected" not in origin_of(str(run.best))


def test_only_a_report_with_no_findings_gets_them_from_its_fields_and_the_job(run):
    known = Finding("known", "The job knows this.", blocks=True)
    run.write("report.json", {"warnings": ["Mind this.", "3 prompts were in the training data."]})
    report = run.read("report.json", findings=[known])
    blocks = [(finding["name"], finding["blocks"]) for finding in report["findings"]]
    assert blocks == [("trained_on_test", True), ("known", True), ("warning", False)]
    run.write("report.json", {"findings": []})
    assert run.read("report.json", findings=[known])["findings"] == []


@pytest.mark.parametrize(("same_outputs", "is_outdated"), [(3, True), (4, False)])
def test_an_engines_unchecked_outputs_are_measured_again(run, same_outputs, is_outdated):
    level = {"requests": 4, "best_draft": {"same_outputs": same_outputs}}
    run.write("report.json", {"loop": {}, "concurrency": [level]})
    assert needs_measuring_again(run.read("report.json")) == is_outdated


def test_counts_of_temperatures_become_sampling_settings(run):
    summary = {"kept": 5, "sampling": {"temperature": {"0.7": 3}}}
    run.write("data.json", summary | {"eval": summary})
    run.write("prompts.json", {"kept": {"summary": summary}})
    for part in (run.read("data.json"), run.read("data.json")["eval"], run.read("prompts.json")["kept"]["summary"]):
        assert part["sampling_settings"] == [{"temperature": 0.7, "rows": 3}, {"rows": 2}]


def test_a_sample_with_no_weight_belongs_to_no_conversation(run):
    tiny.write_rows(Path(run.path, "samples.jsonl"), [{"conversation": 7}, {"conversation": 7, "weight": 2.0}])
    assert [(row["conversation"], row["weight"]) for row in run.samples()] == [(None, 1.0), (7, 2.0)]
