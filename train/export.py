"""`draftsmith export draft=D format=gguf` writes a draft in another format, with its model card."""

import os
import shutil
from dataclasses import replace
from pathlib import Path

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config, ExportConfig
from distill import UserError, atomic, file_digest, first_line, log, read_json, redacted, require, write_json
from distill.drafters import DEFAULT_DEPTH, Traits, open_draft
from distill.drafters.loading import LOOKUP, require_loadable, saved_traits
from distill.drafters.tables import ORIGIN_FILE
from distill.engines import engines
from distill.engines.base import Engine
from distill.files import FORMAT_VERSION
from distill.formats import FLAT
from distill.formats.gguf_models import ADAPTERS, adapter_file
from distill.formats.layouts import write_flat, write_speculators
from distill.formats.merged import MERGED, write_merged
from distill.run import RunFolder, ranks
from distill.run.leaks import HASHES_FILE
from distill.run.origin import origin_of, run_report, was_measured_on
from distill.targets import Pretrained
from distill.targets.lora import adapters_of
from eval.inputs import Inputs, open_drafts
from eval.report.card import CARD, Card, copy_cards, write_card
from eval.report.verdict import with_verdict
from eval.report.view import Report
from eval.stored import TEMPLATE_FILE

_MARKER = "export.json"
_SMALL = 1 << 26  # Bytes.
_UNPUBLISHED = HASHES_FILE, TEMPLATE_FILE  # They tell of the prompts.


def export(config: Config) -> None:
    """Check that the draft can be served in the chosen format, then write it with its model card."""
    config, drafts = open_drafts(config)
    require(len(drafts) == 1 and drafts != [LOOKUP], "Export takes one draft with weights. Pass draft=<folder>.")
    require(ranks.count() == 1, "Export is one process. Start it without torchrun.")
    (name,) = drafts
    form = config.format
    target = Inputs(config).pretrained
    pretrained = open_draft(name)[0]
    draft = saved_traits(name, target)
    report = _read_report(config.export.report, name, target)
    depth = _choose_depth(config.eval.depths, name, draft=draft, report=report)
    if not report:
        fix = "Run `draftsmith eval` and set export.report, or choose with eval.depths=[N]."
        fault = "no report is about this draft on this target's present weights and stop tokens"
        log.warning("Warning: %s, so the card has depth %d and no figures. %s", fault, depth, fix)
    if form == FLAT and "checkpoint" in report:  # The card's command names the export, which holds no prompts.
        report["confirm_with"] = ["eval.path=YOUR_PROMPTS", *report.get("confirm_with", ["serve.engine=vllm"])]
    card = Card(draft=draft, target=target, report=report, depth=depth, place=name, format=form)
    _require_servable(card, config.serve.engine)
    if config.dry_run:
        return
    require_loadable(name, target)
    with RunFolder(run_folder(config, "export")).locked() as run:
        folder = run.path.absolute() / form
        card = replace(card, place=str(folder))
        _write_export(folder, pretrained, card, settings=config.export)
        log.info("Exported to %s. Its %s has the command that serves it.", folder, CARD)
        if config.export.push:
            write_card(folder, replace(card, place=config.export.push))
            try:
                _push(folder, config.export.push, config.export.private)
            finally:
                write_card(folder, card)


def _read_report(named: str | None, draft: str, target: Pretrained) -> Report:
    """Return the report of this draft on this target, from the `named` folder or the draft's run; empty if none."""
    report = run_report(draft, named)[1]
    fits = bool(report) and was_measured_on(report, target)
    require(fits or not named, f"export.report is {named}, which holds no report of this draft on this target.")
    return Report(with_verdict(report, report.get("min_speedup")) if fits else {})


def _choose_depth(depths: list[int], name: str, *, draft: Traits, report: Report) -> int:
    """Return the only depth that is asked for, or else the one that was measured, selected or trained."""
    if len(depths) == 1:
        return depths[0]
    if report and report.chain_depth:
        return report.chain_depth
    selected = (origin_of(name) or {}).get("selected", {})
    return selected.get("depth") or draft.max_depth or DEFAULT_DEPTH


def _implied_engines(form: str) -> list[Engine]:
    """List the engines that load only this format, one of which an export in it must be for."""
    return [engine for engine in engines().values() if engine.formats == (form,) and form != FLAT]


def _require_servable(card: Card, named: str | None) -> None:
    """Refuse a draft that the format's engine or the `named` one cannot serve, and warn of what they ignore."""
    meant = _implied_engines(card.format)
    if named and engines()[named] not in meant:
        meant.append(engines()[named])
    for engine in meant:
        limits = engine.limits(card.draft, card.target, card.depth)
        if limits.refused:
            raise UserError(f"{engine.name} cannot serve {'; nor '.join(limits.refused)}.{_other_engines(card)}")
        for text in limits.ignored:
            log.warning("Warning: %s ignores %s.", engine.name, text)


def _other_engines(card: Card) -> str:
    """Say which engines serve the draft in the flat layout, if any do."""
    flat = (engine for engine in engines().values() if FLAT in engine.formats)
    names = [engine.name for engine in flat if not engine.limits(card.draft, card.target, card.depth).refused]
    return f" With format={FLAT}, {' or '.join(names)} serves it." if names else ""


def _write_export(folder: Path, pretrained: Pretrained, card: Card, settings: ExportConfig) -> None:
    """Write the whole export, with its card and a record of its files, in place of any earlier one."""
    _require_replaceable(folder, pretrained)
    with atomic(folder, is_model=True) as scratch:
        scratch.mkdir()
        if card.format == "gguf":
            write_ggufs(scratch, pretrained, card, settings=settings)
        elif card.format == "speculators":
            write_speculators(scratch, pretrained, card.draft, target=card.target, depth=card.depth)
        else:
            write_flat(scratch, pretrained, card.draft, target=card.target)
        if card.format != "gguf" and card.target.base and settings.target:
            write_merged(scratch / MERGED, card.target)
        (pretrained if card.draft.standalone else card.target).copy_tokenizer(scratch)
        for path in filter(None, map(pretrained.file, (ORIGIN_FILE, *_UNPUBLISHED))):
            if os.access(path, os.R_OK):
                shutil.copy(path, scratch / path.name)
        stamps = _stamps(scratch)
        copy_cards(folder, scratch)
        write_card(scratch, card)
        record = {"from": pretrained.fingerprint, "files": sorted(path.name for path in scratch.iterdir())}
        write_json(scratch / _MARKER, {"format_version": FORMAT_VERSION, **record, "stamps": stamps})


def write_ggufs(folder: Path, pretrained: Pretrained, card: Card, settings: ExportConfig) -> None:
    """Write draft.gguf, in any type that a tuning chose. Also write target.gguf, if it is wanted and possible."""
    from distill.formats import gguf_file  # Only this format needs the gguf package.

    dtype = settings.dtype
    for engine in _implied_engines(card.format):
        tuned = Report(card.report).tuned_speculation(engine.name, card.depth)
        if tuned and tuned.dtype and settings.dtype == "auto":
            dtype = tuned.dtype
    gguf_file.write_draft_gguf(folder / "draft.gguf", pretrained, card.draft, target=card.target, dtype=dtype)
    if not settings.target:
        return
    try:
        gguf_file.require_writable(card.target)
    except UserError as reason:
        log.warning("Warning: only the draft is written. %s", reason)
    else:
        gguf_file.write_target_gguf(folder / "target.gguf", card.target, settings.dtype)
        for name, adapter in adapters_of(card.target).items():
            (folder / ADAPTERS).mkdir(exist_ok=True)
            gguf_file.write_adapter_gguf(folder / adapter_file(name), adapter, card.target)


def _require_replaceable(folder: Path, pretrained: Pretrained) -> None:
    """Refuse to overwrite `folder` if it holds anything but an earlier export of the same draft, as it was written."""
    record = read_json(folder / _MARKER, FORMAT_VERSION) if (folder / _MARKER).exists() else {}
    ours = {_MARKER, *record.get("files", ())} if record.get("from") == pretrained.fingerprint else set()
    cards = {path.name for path in folder.glob("README*.md")} if ours else set()  # They are carried over.
    others = [folder.name] if folder.is_file() else sorted({path.name for path in folder.glob("*")} - ours - cards)
    require(not others, f"{folder} holds {', '.join(others[:3])}, which would be overwritten. Choose another run.dir.")
    if "stamps" in record:
        edited = sorted(name for name, stamp in _stamps(folder).items() if record["stamps"].get(name) != stamp)
        fault = f"{folder} holds changes to {', '.join(edited[:3])}, which would be overwritten."
        require(not edited, f"{fault} Choose another run.dir.")


def _stamps(folder: Path) -> dict[str, str]:
    """Describe each exported file, so that an edit shows: by its hash, or if it is large by its size."""
    files = (path for path in folder.rglob("*") if path.is_file() and not path.match("README*.md"))
    return {
        str(path.relative_to(folder)): file_digest(path) if path.stat().st_size < _SMALL else str(path.stat().st_size)
        for path in files
        if path.name != _MARKER
    }


def _push(folder: Path, name: str, private: bool) -> None:
    from huggingface_hub import HfApi

    card = (folder / CARD).read_text(errors="replace")
    require(redacted(card) == card, f"Your text in {folder / CARD} holds a key or a token. Remove it to push.")
    try:
        api = HfApi()
        api.create_repo(name, private=private, exist_ok=True)
        require(not private or api.repo_info(name).private, "it is public. Set export.private=false to push anyway.")
        kept = ["target.gguf", f"{MERGED}/*", f"{ADAPTERS}/*", "README.*.md", *_UNPUBLISHED]
        api.upload_folder(repo_id=name, folder_path=folder, ignore_patterns=kept)
    except Exception as error:  # The client's errors share no base with those of its transport.
        raise UserError(
            f"The export is in {folder}, but pushing it to {name} failed: {first_line(error)}\n"
            "Check the name, and run `hf auth login` with a token that may write."
        ) from error
    log.info("Pushed to %s.", name)


def main() -> None:
    run_command(export)


if __name__ == "__main__":
    main()
