"""`python -m eval.run draft=D`: real speculative decoding for one draft, against plain decoding."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import SETTINGS_FILE, open_run
from conf.schema import Config
from distill.data.prompts import Prompt
from distill.drafters.loading import LOOKUP, load_draft, locate
from distill.errors import UserError, require
from distill.files import write_json
from eval.inputs import load_bench, open_target, read_test_data
from eval.measure import Bench
from eval.report import build_report, print_report, write_report
from eval.select import Race


def report_on(
    bench: Bench, draft: str, depths: Sequence[int], prompts: Sequence[Prompt], folder: Path, **extra: Any
) -> dict[str, Any]:
    """Load a draft from disk, time it, and write the report with `extra` fields."""
    race = Race.run(bench, {draft: load_draft(draft, bench.target)}, depths, prompts, "Testing")
    report = build_report(bench, race) | extra
    write_report(folder, report, race)
    return report


def evaluate(config: Config) -> None:
    if config.draft is None:
        raise UserError("No draft is set. Pass draft=<folder or hub id>, or draft=lookup.")
    source = open_target(config)
    if config.draft != LOOKUP:
        locate(config.draft)
    data = read_test_data(config, source)
    with open_run(config, evaluation=True) as folder:
        require(
            not (folder / SETTINGS_FILE).exists(),
            f"{folder} belongs to a training run, whose report would be lost. Choose another run.dir.",
        )
        write_json(folder / "data.json", data.summary)
        if not config.dry_run:
            bench = load_bench(config, source)
            print_report(report_on(bench, config.draft, config.eval.depths, data.splits.test, folder), folder)


def main() -> None:
    run_command(evaluate)


if __name__ == "__main__":
    main()
