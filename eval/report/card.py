"""Writes a draft's model card, README.md, which says what was measured and how to serve it. It quotes no prompt."""

import functools
import re
import shlex
import shutil
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import jinja2

from distill import printable, require
from distill.drafters import Traits
from distill.engines import engines
from distill.engines.base import Engine
from distill.engines.launch import EXPORT_FOLDER, Deployment
from distill.engines.rules import EngineLimits
from distill.formats import FLAT
from distill.targets import Pretrained
from distill.targets.lora import adapters_of
from eval.findings import target_findings
from eval.overrides import hydra_text
from eval.report import engine as engine_words
from eval.report import tables, words
from eval.report.edits import write_keeping_edits
from eval.report.verdict import verdict_and_command
from eval.report.view import Record, Report

CARD = "README.md"
_TAGS = "tags: [speculative-decoding, draftsmith, "  # They also tell a card of ours from any other README.


@dataclass(frozen=True, kw_only=True)
class Card:
    """Holds what a model card is about."""

    draft: Traits
    target: Pretrained
    report: Record  # Empty if the draft has not been measured.
    depth: int
    place: str  # How the commands name the draft's folder: by its absolute path, or a hub id.
    format: str = FLAT
    is_measured: bool = False  # The report's engine ran these very files, so its section holds the commands that ran.


@dataclass(frozen=True, kw_only=True)
class _EngineSection:
    engine: Engine
    limits: EngineLimits
    code: str = ""  # None of the rest is set for a draft that is refused.
    language: str = ""
    is_tuned: bool = False
    notes: Sequence[str] = ()


def require_no_other_readme(folder: Path) -> None:
    path = folder / CARD
    is_free = not path.exists() or _TAGS in path.read_text(errors="replace")
    require(is_free, f"{path} is not a model card of ours, and would be overwritten. Choose another run.dir.")


def copy_cards(old: Path, new: Path) -> None:
    """Carry a card, with the user's edits, into the folder that replaces its own."""
    for path in old.glob("README*.md"):
        shutil.copy(path, new)


def write_card(folder: Path, card: Card) -> None:
    """Write the model card into `folder`, and keep what the user has added to an earlier one."""
    local = Path(card.target.name).expanduser()
    if local.is_dir():
        card = replace(card, target=replace(card.target, name=str(local.absolute())))
    report = Report(card.report)
    findings = list(target_findings(card.target, None))
    verdict = confirming_command = None
    if report:
        findings = [*words.shown_findings(report), *findings]
        verdict, confirming_command = verdict_and_command(report, card.place if card.format == FLAT else None)
    # A draft in the flat layout can be exported for every other engine.
    loading = [engine for engine in engines().values() if card.format in (FLAT, *engine.formats)]
    text = _template().render(
        card=card,
        report=report,
        base_model=None if local.is_dir() else card.target.name,
        verdict=verdict,
        confirming_command=confirming_command,
        findings=list(dict.fromkeys(findings)),
        sections=[_build_section(engine, card, folder) for engine in loading],
    )
    write_keeping_edits(folder / CARD, text, _TAGS)


def _build_section(engine: Engine, card: Card, folder: Path) -> _EngineSection:
    limits = engine.limits(card.draft, card.target, card.depth)
    if limits.refused:
        return _EngineSection(engine=engine, limits=limits)
    report = Report(card.report)
    samples = bool(report.get("sampling", {}).get("temperature"))
    deployment = Deployment(
        draft=card.draft,
        target=card.target,
        place=card.place,
        depth=card.depth,
        dtype="float32" if report.get("runtime", {}).get("precision") == "fp32" else "bfloat16",
        format=card.format,
        folder=folder,
        samples=samples,
        verifies_blocks=samples and bool(report.get("block_verification")),
        tuned=report.tuned_speculation(engine.name, card.depth),
    )
    instructions = engine.instructions(deployment)
    exporting = [_export_command(card, instructions.export)] if instructions.export else []
    return _EngineSection(
        engine=engine,
        limits=limits,
        code="\n".join([*exporting, instructions.text]),
        language=instructions.language,
        is_tuned=deployment.tuned is not None,
        notes=list(engine.notes(deployment)),
    )


def _export_command(card: Card, form: str) -> str:
    """Return the command that exports the draft and its target to where an engine's instructions look for them."""
    target = card.target
    overrides = [f"draft={hydra_text(card.place)}", f"target.model={hydra_text(target.name)}"]
    if target.revision:
        overrides.append(f"target.revision={hydra_text(target.revision)}")
    if adapters := [f"{name}:{hydra_text(each.place)}" for name, each in adapters_of(target).items()]:
        overrides.append("target.adapters={" + ",".join(adapters) + "}")
    if target.trust_remote_code:
        overrides.append("target.trust_remote_code=true")
    return shlex.join(["draftsmith", "export", *overrides, f"format={form}", f"run.dir={EXPORT_FOLDER}"])


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."), trim_blocks=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {"plain": _escape, "inline_code": _inline_code, "code_block": _code_block}
    environment.globals |= {"tags": _TAGS, "words": words, "engine_words": engine_words, "tables": tables}
    return environment.get_template("card.jinja")


def _escape(text: str) -> str:
    """Escape what Markdown would read as a link, an image, code or HTML. A finding can name a user's file."""
    return re.sub(r"[\\`*<\[]", r"\\\g<0>", " ".join(printable(text).split()))


def _inline_code(text: str) -> str:
    fence = _fence(text, least=1)
    return f"{fence} {' '.join(printable(text).split())} {fence}"


def _code_block(text: str, language: str) -> str:
    fence = _fence(text, least=3)
    return f"{fence}{language}\n{text}\n{fence}"


def _fence(text: str, least: int) -> str:
    """Return a run of backticks that is longer than any in the text."""
    longest = max(map(len, re.findall("`+", text)), default=0)
    return "`" * max(least, longest + 1)
