"""`python -m eval.run draft=D` times real speculative decoding against plain decoding, and ranks several drafts."""

import functools
from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config, EvalConfig
from distill import read_json
from distill.drafters import Drafter
from distill.drafters.loading import LOOKUP, load_draft, require_fitting
from distill.job import locked, ranks
from eval.inputs import Inputs, find_drafts, target_for
from eval.measure import Bench, Prompts
from eval.report import build_report, write_report, write_samples
from eval.report.caveats import caveats, with_caveats
from eval.report.display import print_report
from eval.select import Comparison
from eval.verdict import exit_code, with_verdict
from eval.with_lookup import with_lookup


def report_on_drafts(
    settings: EvalConfig,
    bench: Bench,
    drafts: Sequence[str],
    depths: Sequence[int],
    nodes: Sequence[int],
    prompts: Prompts,
    folder: Path,
    **extra: Any,
) -> dict[str, Any]:
    """Load drafts from disk, time them in each shape, and write the report with `extra`. Call it on one replica."""
    loaded = {name: load_draft(name, bench.target) for name in drafts}
    pairs = {
        name: with_lookup(bench, name, draft, max(depths))
        for name, draft in loaded.items()
        if settings.with_lookup and isinstance(draft, Drafter)
    }
    comparison = Comparison.run(bench, loaded, depths, prompts, "Testing", nodes, settings.lookup, pairs)
    if pair := pairs.get(comparison.winner.draft):
        extra["with_lookup"] = {"costs": asdict(pair.costs), "calibrated": bool(pair.weights)}
    report = build_report(bench, comparison) | extra
    summary = read_json(folder / "data.json") if (folder / "data.json").exists() else {}
    ranked, tested = dict.fromkeys([report["draft"], *drafts]), [tuple(run.prompt_ids) for run in comparison.baseline]
    found = caveats(summary, bench.sampling, bench.target.source, bench.renderer, list(ranked), tested)
    report = with_verdict(with_caveats(report, found), settings.min_speedup)
    if ranks.is_main():
        write_samples(folder, comparison)
        write_report(folder, report)
    return report


def run_evaluation(config: Config) -> dict[str, Any]:
    """Measure the drafts that the config names. Return the report, or after a dry run the content of data.json."""
    drafts = find_drafts(config.draft)
    inputs = Inputs(replace(config, target=target_for(drafts, config.target)))
    for name in drafts:
        if name != LOOKUP:
            require_fitting(name, inputs.source)
    data, shapes = inputs.read_test_data(), (config.eval.depths, [0, *config.eval.tree_nodes])
    with locked(run_folder(inputs.config, "eval"), data.summary) as folder:
        if config.dry_run:
            return data.summary
        work = functools.partial(report_on_drafts, config.eval, inputs.bench, drafts, *shapes, data.splits.test, folder)
        report = ranks.on_first_replica(work)
        ranks.on_main(lambda: print_report(report, folder))
        return report


def main() -> None:
    run_command(lambda config: exit_code(run_evaluation(config)))


if __name__ == "__main__":
    main()
