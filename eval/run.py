"""`python -m eval.run draft=D`: real speculative decoding against plain decoding. Several drafts are ranked."""

import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from conf import ranks
from conf.entry import run_command
from conf.runs import open_measurement
from conf.schema import Config
from distill.drafters.loading import LOOKUP, load_draft, locate
from distill.drafters.saved import require_fitting
from distill.errors import require
from eval.inputs import load_bench, open_target, read_test_data
from eval.measure import Bench, Prompts
from eval.report import build_report, write_report, write_samples
from eval.report.provenance import origin_of
from eval.report.terminal import print_report
from eval.select import Race
from eval.verdict import exit_code, judged


def report_on(
    config: Config,
    bench: Bench,
    drafts: Sequence[str],
    depths: Sequence[int],
    nodes: Sequence[int],
    prompts: Prompts,
    folder: Path,
    **extra: Any,
) -> dict[str, Any]:
    """Load drafts from disk, time them on one replica while the others rest, and write the report with `extra`."""

    def measure() -> dict[str, Any]:
        loaded = {name: load_draft(name, bench.target) for name in drafts}
        race = Race.run(bench, loaded, depths, prompts, "Testing", nodes, config.eval.lookup)
        report = judged(build_report(bench, race) | extra, config.eval.min_speedup)
        if ranks.is_main():
            write_samples(folder, race)
            write_report(folder, report)
        return report

    return ranks.on_first_replica(measure)


def drafts_of(config: Config) -> list[str]:
    """A glob stands for the drafts and finished runs that it matches, so it can name a whole sweep."""
    require(config.draft, "No draft is set. Pass draft=<folder or hub id>, draft=[A,B] or draft=lookup.")
    names = []
    for name in map(str, config.draft if isinstance(config.draft, list) else [config.draft]):
        path = Path(name).expanduser()
        if re.search(r"[*?[]", name) and not path.exists():
            matches = sorted(glob.glob(str(path)))  # noqa: PTH207  The pattern may be absolute.
            found = [m for m in matches if any(Path(m, part, "config.json").exists() for part in (".", "best"))]
            require(found, f"{name} matches no draft and no finished run.")
            names += found
        else:
            names.append(name)
    for name in names:
        if name != LOOKUP:
            locate(name)
    return list(dict.fromkeys(names))


def with_target_of(drafts: Sequence[str], config: Config) -> Config:
    """Where no target is set, the one that the drafts were trained for."""
    origins = [] if config.target.model else list(filter(None, map(origin_of, drafts)))
    if not origins:
        return config
    require(
        len({origin["fingerprint"] for origin in origins}) == 1, "The drafts have different targets. Set target.model."
    )
    return replace(
        config, target=replace(config.target, model=origins[0]["target"], revision=origins[0].get("revision"))
    )


def evaluate(config: Config) -> int:
    drafts = drafts_of(config)
    config = with_target_of(drafts, config)
    source = open_target(config)
    for name in drafts:
        if name != LOOKUP:
            require_fitting(name, source)
    data = read_test_data(config, source)
    with open_measurement(config, "eval", data.summary) as folder:
        if config.dry_run:
            return 0
        shapes = config.eval.depths, [0, *config.eval.tree_nodes]
        report = report_on(config, load_bench(config, source), drafts, *shapes, data.splits.test, folder)
        ranks.on_main(lambda: print_report(report, folder))
        return exit_code(report)


def main() -> None:
    run_command(evaluate)


if __name__ == "__main__":
    main()
