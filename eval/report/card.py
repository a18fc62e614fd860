"""Writes a draft's model card, README.md, which says what was measured and how to serve it. It quotes no prompt."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from distill import printable, require
from distill.drafters import Traits
from distill.engines import engines
from distill.engines.base import Deployment
from distill.targets import Pretrained
from eval.findings import target_findings
from eval.report import served, words
from eval.report.edits import write_keeping_edits
from eval.verdict import blocking, explain_verdict

CARD = "README.md"
_TAGS = "tags: [speculative-decoding, draftsmith, "
_UNMEASURED = "Nothing yet. Run `draftsmith eval`, and name its folder in `export.report` when you export."
_NOT_MEASURED = "This command has not been measured."
_LIKE_MEASURED = "This command has the tuned flags of speculation. Take your model and other flags from the one above."


def require_no_other_readme(folder: Path) -> None:
    path = folder / CARD
    is_free = not path.exists() or _TAGS in path.read_text(errors="replace")
    require(is_free, f"{path} is not a model card of ours, and would be overwritten. Choose another run.dir.")


def copy_cards(old: Path, new: Path) -> None:
    """Carry a card, with the user's edits, into the folder that replaces its own."""
    for path in old.glob("README*.md"):
        shutil.copy(path, new)


def write_card(
    folder: Path,
    draft: Traits,
    target: Pretrained,
    report: dict[str, Any],
    depth: int,
    place: str,
    form: str = "native",
    is_measured: bool = False,
) -> None:
    """Write the model card into `folder`. Its commands name the folder as `place`: an absolute path, or a hub id.

    If the report's engine `is_measured` with these very files, its section holds the commands that were measured.
    """
    local = Path(target.name).expanduser()
    target = replace(target, name=str(local.absolute())) if local.is_dir() else target
    promise = "" if report and blocking(report) else " The output stays that of the model."
    lines = [
        "---",
        *([] if local.is_dir() else [f"base_model: {target.name}"]),
        f"{_TAGS}{draft.family}]",
        "---",
        f"# A draft for {_code(target.name)}",
        f"\nThis {draft.family} draft proposes tokens for speculative decoding.{promise}",
        "\n## Measured\n",
        *(_figures(report, place if form == "native" else None) if report else [_UNMEASURED]),
    ]
    lines += [] if is_measured or "loop" not in report else _measured_commands(report)
    if findings := dict.fromkeys([*(words.findings(report) if report else ()), *target_findings(target, None)]):
        lines += ["\n## Findings\n", *(f"- {_plain(str(finding))}" for finding in findings)]
    lines.append("\n## Serving" if is_measured else f"\n## Serving at depth {depth}")
    dtype = "float32" if report.get("runtime", {}).get("precision") == "fp32" else "bfloat16"
    samples = bool(report.get("sampling", {}).get("temperature"))
    verifying = samples, samples and bool(report.get("block_verification"))
    deployment = Deployment(draft, target, place, depth, dtype, form, folder, *verifying)
    for engine in (engine for engine in engines().values() if form in ("native", *engine.formats)):
        found = engine.limits(draft, target, depth)
        lines.append(f"\n### {engine.title}\n")
        if is_measured and engine.name == report["engine"]:
            lines += _measured_commands(report)
            continue
        refusal = f"It cannot serve {'; nor '.join(found.refused)}."
        own = replace(deployment, tuned=served.tuned_for(report, engine.name, depth))
        lines.append(refusal if found.refused else _block(*engine.instructions(own)))
        lines += [f"\n{_LIKE_MEASURED if own.tuned else _NOT_MEASURED}"] * ("loop" in report and not found.refused)
        lines += [f"\nIt ignores {text}." for text in found.ignored if not found.refused]
        lines += [f"\n{note}" for note in engine.notes(deployment) if not found.refused]
    write_keeping_edits(folder / CARD, "\n".join(lines) + "\n", _TAGS)


def _measured_commands(report: dict[str, Any]) -> list[str]:
    return [
        f"{_block('bash', command)}\n\n{levels}, with a loopback address added.\n"
        for levels, command in served.commands(report)
    ]


def _figures(report: dict[str, Any], place: str | None) -> Iterator[str]:
    if "loop" in report:
        for title, columns, rows in served.tables(report):
            yield f"{title}:\n"
            yield from (f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *rows))
            yield ""
        yield f"{next(words.notes(report))} {' '.join(served.notes(report))} {_plain(explain_verdict(report))}\n"
        return
    yield "| Depth | Accept length | Speedup (95% interval) |\n|---|---|---|"
    for row, note in ((report["alone"], ""), (report, ", with lookup")) if report.get("alone") else ((report, ""),):
        yield f"| {words.shape(row)}{note} | {row['accept_length']:.2f} | {words.ratio(row['speedup'])} |"
    if row := report.get("native"):
        yield f"| {words.shape(row)}, the native head | {row['accept_length']:.2f} | {words.ratio(row['speedup'])} |"
    yield ""
    verdict, _, command = explain_verdict(report, place).partition(": draftsmith eval ")
    confirming = f":\n\n{_block('bash', f'draftsmith eval {command}')}" if command else ""
    yield f"{next(words.notes(report))} {_plain(verdict)}{confirming}"
    if report.get("nodes") or report["min_confidence"]:
        yield "\nThe commands below draft whole chains, so their figures will differ."
    if report.get("alone"):
        yield "\nThe commands below serve the draft without lookup, as in the first row."


def _fence(text: str, least: int) -> str:
    return "`" * max(least, 1 + max(map(len, re.findall("`+", text)), default=0))


def _plain(text: str) -> str:
    """Escape what Markdown would read as a link, an image, code or HTML. A finding can name a user's file."""
    return re.sub(r"[\\`*<\[]", r"\\\g<0>", " ".join(printable(text).split()))


def _code(text: str) -> str:
    return f"{_fence(text, 1)} {' '.join(printable(text).split())} {_fence(text, 1)}"


def _block(language: str, text: str) -> str:
    return f"{_fence(text, 3)}{language}\n{text}\n{_fence(text, 3)}"
