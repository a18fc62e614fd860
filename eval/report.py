"""report.json, samples.jsonl and the table in the terminal."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from distill.files import atomic, write_json
from eval.decode import Decoded
from eval.measure import Bench
from eval.select import Race
from eval.stats import Estimate, accept_length, decode_only_speedup, speedup

FORMAT_VERSION = 1

_VERDICTS = {
    "ship": "ship at depth {depth}. The whole interval lies above 1.",
    "do_not_ship": "do not ship. The draft slows this target down on this device.",
    "inconclusive": "inconclusive. The interval does not exclude 1; more test prompts (eval.limit) narrow it.",
}


def verdict(estimate: Estimate) -> str:
    return "ship" if estimate.above_one else "do_not_ship" if estimate.below_one else "inconclusive"


def build_report(bench: Bench, race: Race) -> dict[str, Any]:
    winner, baseline, target = race.winner, race.baseline, bench.target
    runs = race.runs[winner]
    estimate, decode_only = speedup(baseline, runs), decode_only_speedup(baseline, runs)
    identical = sum(a.output_ids == b.output_ids for a, b in zip(baseline, runs, strict=True))
    return {
        "format_version": FORMAT_VERSION,
        "accept_length": accept_length(runs),
        "depth": winner.depth,
        "speedup": asdict(estimate),
        "verdict": verdict(estimate),
        "decode_only_speedup": decode_only and asdict(decode_only),
        "prompts": len(runs),
        "identical_outputs": identical if bench.sampling.greedy else None,
        "speculative": _totals(runs),
        "baseline": _totals(baseline),
        "test": race.table(),
        "draft": winner.draft,
        "target": {"model": target.source.name, "fingerprint": target.source.fingerprint},
        "sampling": asdict(bench.sampling),
        "max_new_tokens": bench.max_new_tokens,
        "min_confidence": bench.min_confidence,
        "runtime": target.runtime.describe(),
        "versions": {name: version(name) for name in ("torch", "transformers")},
    }


def _totals(runs: Sequence[Decoded]) -> dict[str, Any]:
    seconds = {part: sum(getattr(run, f"{part}_seconds") for run in runs) for part in ("prefill", "draft", "verify")}
    total = sum(run.seconds for run in runs)
    return {
        "tokens": sum(len(run.output_ids) for run in runs),
        "rounds": sum(len(run.rounds) for run in runs),
        "seconds": seconds | {"rest": total - sum(seconds.values()), "total": total},
    }


def write_report(folder: Path, report: dict[str, Any], race: Race) -> None:
    """The report goes last: it marks the run as finished."""
    with atomic(folder / "samples.jsonl") as scratch, scratch.open("w") as samples:
        for run, plain in zip(race.runs[race.winner], race.baseline, strict=True):
            baseline = {"baseline_seconds": plain.seconds, "baseline_tokens": len(plain.output_ids)}
            samples.write(json.dumps(asdict(run) | baseline) + "\n")
    write_json(folder / "report.json", report)


def print_report(report: dict[str, Any], folder: Path) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    table = Table(
        "Prompts", "Draft", "Depth", "Accept length", "Speedup (95% interval)", box=box.SIMPLE_HEAD, pad_edge=False
    )
    for stage in ("selection", "test"):
        for row in report.get(stage, ()):
            cells = (
                stage,
                Path(row["draft"]).name,
                row["depth"],
                f"{row['accept_length']:.2f}",
                Estimate(**row["speedup"]),
            )
            table.add_row(*(Text(str(cell)) for cell in cells))
        table.add_section()
    console.print(table)
    lines = [f"Test: {report['prompts']} prompts, prefill included, on {report['runtime']['device']}."]
    if report["identical_outputs"] is not None:
        lines.append(f"{report['identical_outputs']} of {report['prompts']} outputs equal plain decoding's.")
    if len(report["test"]) > 1:
        lines.append("The depth was chosen on these same prompts, which flatters its speedup a little.")
    lines += [f"Verdict: {_VERDICTS[report['verdict']].format(depth=report['depth'])}", f"Files: {folder}"]
    console.print("\n".join(lines), soft_wrap=True)
