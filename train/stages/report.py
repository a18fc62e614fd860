"""Has the judge measure best/ on the test prompts, and writes the report and the model card."""

from dataclasses import replace
from typing import Any

from distill import digest, log, redacted
from distill.data import Data
from distill.drafters import saved_traits
from distill.drafters.loading import NATIVE, has_native
from distill.run import RunFolder, ranks
from distill.run.origin import fingerprint_of, has_same_stops, run_report
from distill.run.upgrade import needs_measuring_again
from eval.inputs import Inputs
from eval.judges import Choice, Judge
from eval.report.card import Card, write_card
from eval.report.display import print_report
from eval.report.files import write_report, write_result
from eval.report.verdict import with_verdict
from eval.report.view import Report
from eval.result import Selected
from eval.rivals import named_rivals
from train.budget import Budget
from train.derive.facts import Devices
from train.outlook import make_outlook
from train.stages.start import run_findings
from train.stored.laps import Laps
from train.tracking import Tracker


def report_on_draft(
    run: RunFolder,
    judge: Judge,
    selection: dict[str, Any],
    *,
    probe: str | None,
    data: Data,
    budget: Budget,
    laps: Laps,
) -> dict[str, Any]:
    """Test the selected draft on prompts that nothing else has seen, and return the content of report.json."""
    inputs = judge.inputs
    choice = Choice(
        str(run.best), selection["depth"], nodes=selection["nodes"], tuning=selection.get("tuning", []), probe=probe
    )
    splits = replace(data.splits, selection=budget.selection_prompts(data), test=budget.test_prompts(data))
    result = judge.test(choice, splits)
    laps.end("test")
    devices = Devices.present(inputs.runtime)  # It asks all ranks.

    def write() -> dict[str, Any]:
        selected = Selected(selection["checkpoint"], selection["table"], _test_key(judge, data))
        outlook = make_outlook(inputs, run, result, devices) if inputs.config.eval.outlook else None
        whole = replace(result, selected=selected, outlook=outlook).add_findings(*run_findings(run, inputs, data))
        report = write_result(run.path, whole, inputs.config.eval.min_speedup)
        run.finish_test()
        _write_card(run, inputs, Report(report))
        return report

    return ranks.on_main(write)


def finished_report(run: RunFolder, judge: Judge, data: Data) -> dict[str, Any] | None:
    """Return a finished run's report, written again with the verdict for the present `eval.min_speedup`."""
    report = ranks.on_main(lambda: _renew_report(run, judge, data))
    if report and ranks.on_main(lambda: _lacks_test_metrics(run)):  # The job that wrote it was killed just after.
        with Tracker(judge.inputs.config, run.path) as tracker:
            tracker.show_findings(run_findings(run, judge.inputs, data))
            tracker.conclude(run.read("selection.json").get("steps", 0), report)
    return report


def show_outcome(run: RunFolder, outcome: dict[str, Any]) -> dict[str, Any]:
    """Print the report, or say where the draft is if it was only selected. Return the outcome."""
    if "verdict" not in outcome:
        log.info("The draft is in %s. Repeat the command without run.test=false to test it.", run.best)
    elif ranks.is_main():
        print_report(outcome, run.path)
    return outcome


def _renew_report(run: RunFolder, judge: Judge, data: Data) -> dict[str, Any] | None:
    inputs = judge.inputs
    settings = inputs.config.eval
    if not run.best.is_dir():
        return None
    report = run.read("report.json", findings=[each for each in run_findings(run, inputs, data) if each.blocks])
    if report.get("tested_on") != _test_key(judge, data) or report.get("min_confidence") != settings.min_confidence:
        return None
    if not (run_report(str(run.best))[1] and has_same_stops(report, inputs.pretrained)):
        log.warning("Warning: the draft or the stop tokens have changed since the report, so it is measured again.")
        return None
    if needs_measuring_again(report):
        log.warning("Warning: the report did not check the engine's output, so it is measured again.")
        return None
    log.info("This run is finished.")
    report = redacted(with_verdict(report, settings.min_speedup))
    write_report(run.path, report)
    run.finish_test()  # A job may have been killed just after it wrote the report.
    judge.restore_files(report, str(run.best))
    _write_card(run, inputs, Report(report))
    return report


def _lacks_test_metrics(run: RunFolder) -> bool:
    return (run.path / "metrics.jsonl").exists() and not any("test/depth" in row for row in run.metrics())


def _test_key(judge: Judge, data: Data) -> str:
    """Hash the test's prompts, its conditions, and all that the draft is held against."""
    target = judge.inputs.pretrained
    settings = judge.inputs.config.eval
    parts = [list(map(ascii, data.splits.test)), judge.conditions, settings.lookup]
    if settings.with_lookup:
        parts.append("with lookup")
    if judge.engine_key:
        parts.append(judge.engine_key)
    parts += [f"{role} {fingerprint_of(name)}" for role, name in named_rivals(settings, target).items()]
    if settings.native and has_native(target):
        parts.append(NATIVE)
    return digest(parts)


def _write_card(run: RunFolder, inputs: Inputs, report: Report) -> None:
    best = run.best.absolute()
    card = Card(
        draft=saved_traits(str(best), inputs.pretrained),
        target=inputs.pretrained,
        report=report,
        depth=report.chain_depth,
        place=str(best),
        is_measured=report.is_tuned,
    )
    write_card(best, card)
