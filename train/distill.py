"""`draftsmith distill` runs the main job: it trains, selects and tests a draft. Repeating it resumes."""

from typing import Any

from conf.runs import restore_settings, run_folder
from conf.schema import Config
from distill.data import Data
from distill.run import RunFolder
from eval.inputs import resolve_incumbent
from eval.judges import Judge, open_judge
from eval.sweep import run_reporting
from train.budget import Budget
from train.data.launched import open_remote
from train.data.remote import RemoteTarget
from train.stages.probe import train_probe
from train.stages.replies import get_corpus
from train.stages.report import finished_report, report_on_draft, show_outcome
from train.stages.score import score_draft, score_finished_run
from train.stages.selection import select_draft, stored_finalist, stored_selection
from train.stages.start import data_summary, open_run, record_start, run_findings
from train.stages.training import Finalists, fit_step_sizes, train_draft
from train.stored.laps import Laps
from train.tracking import Tracker


def run_job(config: Config, chosen: Data | None = None) -> dict[str, Any]:
    """Train, select and test a draft, and return the report. A dry run returns the content of data.json.

    Prompts that the caller has `chosen` take the place of those that the config's split would give.
    """
    run = RunFolder(run_folder(config))
    config = resolve_incumbent(restore_settings(config, run.path))
    budget = Budget(config, run)
    laps = Laps(run)
    with open_run(config, run, budget, chosen=chosen) as (inputs, data), open_remote(inputs, run) as remote:
        if config.dry_run:
            return data_summary(inputs, data)
        judge = open_judge(inputs, run.path, remote)
        judge.load()
        record_start(run, config, inputs=inputs, data=data)
        if report := finished_report(run, judge, data):
            score_finished_run(run, judge, data=data, budget=budget)
            return show_outcome(run, report)
        with Tracker(inputs.config, run.path) as tracker:
            tracker.show_findings(run_findings(run, inputs, data))
            selection = stored_selection(run, judge)
            if not selection:
                finalists = stored_finalist(run) or _train(
                    run, judge, data, remote=remote, budget=budget, tracker=tracker, laps=laps
                )
                selection = select_draft(run, judge, finalists, data=data, budget=budget)
                laps.end("selection")
            selection = score_draft(run, judge, selection, data=data, budget=budget, tracker=tracker)
            if not config.run.test:
                return show_outcome(run, selection)
            probe = train_probe(run, judge, selection["steps"], remote=remote)
            laps.end("probe")
            report = report_on_draft(run, judge, selection, probe=probe, data=data, budget=budget, laps=laps)
            tracker.conclude(selection["steps"], report)
        return show_outcome(run, report)


def _train(
    run: RunFolder,
    judge: Judge,
    data: Data,
    *,
    remote: RemoteTarget | None,
    budget: Budget,
    tracker: Tracker,
    laps: Laps,
) -> Finalists:
    """Try what could fail later, get the replies, and train. The corpus ends here, since it holds the target."""
    sizes = fit_step_sizes(run, judge.inputs, data)
    judge.rehearse(budget.selection_prompts(data))
    corpus = get_corpus(run, judge, data, remote=remote, budget=budget, tracker=tracker, laps=laps)
    finalists = train_draft(run, judge, corpus, sizes=sizes, data=data, budget=budget, tracker=tracker)
    laps.end("training")
    return finalists


def main() -> None:
    run_reporting(run_job)


if __name__ == "__main__":
    main()
