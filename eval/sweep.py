"""Runs a command that reports on a draft, and ends a multirun with one table of all its jobs."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from conf.sweeps import Outcome, Reporting
from distill.run import RunFolder, ranks
from eval.report.tables import Table, print_tables, ratio
from eval.report.verdict import exit_code
from eval.report.view import OUR_LOOP

_FIGURES = ("depth", "accept_length", "speedup", "verdict", "verdict_for")


def run_reporting(job: Callable[[Config], dict[str, Any]], command: str | None = None) -> None:
    """Run a job that returns its report, and exit with the verdict's code. `command` is None for training."""
    folder = partial(run_folder, job=command)
    has_score = command is None

    def run_and_summarise(config: Config) -> Outcome:
        result = job(config)
        score = None
        if has_score and config.label and not config.dry_run:
            score = ranks.on_main(lambda: RunFolder(folder(config)).read("selection.json").get("score"))
        return Outcome(exit_code(result), score=score, figures={key: result[key] for key in _FIGURES if key in result})

    def compare(outcomes: Sequence[Outcome]) -> None:
        print_tables([sweep_table(outcomes)], [*_explain_scores(outcomes), *_scopes(outcomes)])

    run_command(run_and_summarise, Reporting(folder, compare, has_score))


def sweep_table(outcomes: Sequence[Outcome]) -> Table:
    """Rank the jobs by their score, so that the test chooses nothing, or else by their speedup. Failures come last."""

    def cells(outcome: Outcome) -> dict[str, str]:
        figures = outcome.figures
        verdict = figures.get("verdict", "not tested").replace("_", " ")
        return {
            "Job": outcome.label,
            "Score": f"{outcome.score['value']:.3f}" if outcome.score else "",
            "Depth": str(figures.get("depth", "")),
            "Accept length": f"{figures['accept_length']:.2f}" if "accept_length" in figures else "",
            "Speedup": ratio(figures.get("speedup")),
            "Verdict": f"failed: {outcome.error.splitlines()[0]}" if outcome.error else verdict,
        }

    def merit(outcome: Outcome) -> tuple[float, bool]:
        return (outcome.score or outcome.figures.get("speedup") or {"value": 0})["value"], not outcome.error

    has_scores = any(outcome.score for outcome in outcomes)
    title = "The sweep's jobs, highest score first" if has_scores else "The sweep's jobs, fastest first"
    columns = ["Job", *(["Score"] if has_scores else []), "Depth", "Accept length", "Speedup", "Verdict"]
    return Table.from_cells(title, columns, map(cells, sorted(outcomes, key=merit, reverse=True)))


def _explain_scores(outcomes: Sequence[Outcome]) -> list[str]:
    scores = [outcome.score for outcome in outcomes if outcome.score]
    measures = {score["measure"] for score in scores}
    lines = []
    if "speedup" in measures:
        lines.append("The score is the speedup on the selection prompts. The speedup beside it is the test's.")
    if "accept_length" in measures:
        lines.append("A replay times nothing, so its score is its accept length, which favours larger drafts.")
    if len({score["basis"] for score in scores}) > 1:
        lines.append("The scores are not comparable: the jobs differ in their selection prompts or in how they decode.")
    return lines


def _scopes(outcomes: Sequence[Outcome]) -> list[str]:
    tested = [outcome.figures for outcome in outcomes if "verdict" in outcome.figures]
    is_ours = any(figures.get("verdict_for", OUR_LOOP) == OUR_LOOP for figures in tested)
    ours = "Figures without serve.launch are for our own loop at batch size 1; add serve.launch=true to confirm them."
    apart = "Each job was timed by itself. `draftsmith eval draft=[A,B]` compares drafts in one run."
    return [ours, apart] if is_ours else [apart]
