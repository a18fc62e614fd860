"""Runs a command that reports on a draft, and ends a multirun with one table of all its jobs."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config
from distill import UserError, first_line, require
from distill.run import ranks
from eval.report.tables import Table, print_tables, ratio
from eval.report.verdict import exit_code
from eval.report.view import OUR_LOOP

_OWN_FOLDERS = "To compare the engine's settings, train once, and sweep them with `draftsmith eval` and no run.dir."


def run_reporting(job: Callable[[Config], dict[str, Any]], command: str | None = None) -> None:
    """Run a job that returns its report, and exit with the verdict's code. `command` is None for training."""
    results: list[tuple[str, dict[str, Any]]] = []
    owners: dict[Path, str] = {}

    def run_and_record(config: Config) -> int:
        try:
            if config.serve.launch:
                owner = owners.setdefault(run_folder(config, command), config.label)
                require(owner == config.label, f"This job would overwrite the report of {owner}. {_OWN_FOLDERS}")
            result = job(config)
        except UserError as error:
            results.append((config.label, {"error": first_line(error)}))
            raise
        results.append((config.label, result))
        return exit_code(result)

    def conclude() -> None:
        if ranks.is_main() and any(label for label, _ in results):
            print_tables([sweep_table(results)], _scopes([result for _, result in results]))

    run_command(run_and_record, conclude)


def sweep_table(results: list[tuple[str, dict[str, Any]]]) -> Table:
    """Rank the jobs by their speedup. Those that failed or were not tested come last."""

    def cells(label: str, result: dict[str, Any]) -> list[str]:
        if "verdict" not in result:
            return [label, "", "", "", f"failed: {result['error']}" if "error" in result else "not tested"]
        figures = str(result["depth"]), f"{result['accept_length']:.2f}", ratio(result["speedup"])
        return [label, *figures, result["verdict"].replace("_", " ")]

    ranked = sorted(results, key=lambda each: -(each[1].get("speedup") or {"value": 0})["value"])
    columns = ["Job", "Depth", "Accept length", "Speedup", "Verdict"]
    return Table("The sweep's jobs, fastest first", columns, [cells(*each) for each in ranked])


def _scopes(results: list[dict[str, Any]]) -> list[str]:
    is_ours = any(result.get("verdict_for", OUR_LOOP) == OUR_LOOP for result in results if "verdict" in result)
    ours = "Figures without serve.launch are for our own loop at batch size 1; add serve.launch=true to confirm them."
    apart = "Each job was timed by itself. `draftsmith eval draft=[A,B]` compares drafts in one run."
    return [ours, apart] if is_ours else [apart]
