"""`python -m train.export draft=D format=gguf` writes a draft in another format, with its model card."""

import os
import shutil
from pathlib import Path
from typing import Any

from conf.entry import run_command
from conf.runs import run_folder
from conf.schema import Config, ExportConfig
from distill import UserError, atomic, file_digest, first_line, log, read_json, redacted, require, write_json
from distill.drafters import DEFAULT_DEPTH, Traits, open_draft
from distill.drafters.loading import LOOKUP, require_loadable, saved_traits
from distill.drafters.tables import ORIGIN_FILE
from distill.engines import engines
from distill.engines.launcher import Speculation
from distill.formats.layouts import write_native, write_speculators
from distill.formats.merged import MERGED, write_merged
from distill.run import locked, ranks
from distill.run.leaks import HASHES_FILE
from distill.run.origin import origin_of, run_report, was_measured_on
from distill.targets import Pretrained
from eval.inputs import Inputs, open_drafts
from eval.report.card import CARD, copy_cards, write_card
from eval.report.served import tuned_for
from eval.stored import TEMPLATE_FILE
from eval.verdict import with_verdict

_MARKER = "export.json"
_FORMAT_VERSION = 1
_SMALL = 1 << 26  # Bytes.
_UNPUBLISHED = HASHES_FILE, TEMPLATE_FILE  # They tell of the prompts.


def export(config: Config) -> None:
    """Check that the draft can be served in the chosen format, then write it with its model card."""
    form = config.format
    settings = config.export
    config, drafts = open_drafts(config)
    require(len(drafts) == 1 and drafts != [LOOKUP], "Export takes one draft with weights. Pass draft=<folder>.")
    require(ranks.count() == 1, "Export is one process. Start it without torchrun.")
    target = Inputs(config).pretrained
    pretrained = open_draft(drafts[0])[0]
    draft = saved_traits(drafts[0], target)
    report = _report(settings.report, drafts[0], target)
    depth, *others = config.eval.depths
    measured = report.get("alone") or report.get("loop", report)
    selected = measured.get("depth") or (origin_of(drafts[0]) or {}).get("selected", {}).get("depth")
    depth = (selected or draft.max_depth or DEFAULT_DEPTH) if others else depth
    if not report:
        fix = "Run `draftsmith eval` and set export.report, or choose with eval.depths=[N]."
        fault = "no report is about this draft on this target's present weights and stop tokens"
        log.warning("Warning: %s, so the card has depth %d and no figures. %s", fault, depth, fix)
    if form == "native" and "checkpoint" in report:  # The card's command names the export, which holds no prompts.
        report["confirm_with"] = ["eval.path=YOUR_PROMPTS", *report.get("confirm_with", ["serve.engine=vllm"])]
    # An engine that loads only this format must be the one that the export is for, so its limits are checked.
    meant = [engine for engine in engines().values() if engine.formats == (form,) and form != "native"]
    for engine in dict.fromkeys([*meant, *filter(None, [engines().get(str(config.serve.engine))])]):
        found = engine.limits(draft, target, depth)
        require(not found.refused, f"{engine.name} cannot serve {'; nor '.join(found.refused)}.")
        for text in found.ignored:
            log.warning("Warning: %s ignores %s.", engine.name, text)
    if config.dry_run:
        return
    require_loadable(drafts[0], target)
    tuned = next(filter(None, (tuned_for(report, engine.name, depth) for engine in meant)), None)
    with locked(run_folder(config, "export")) as run:
        folder = run.absolute() / form
        _require_replaceable(folder, pretrained)
        with atomic(folder, is_model=True) as scratch:
            scratch.mkdir()
            _write(scratch, form, settings, pretrained, draft, target, depth, tuned)
            stamps = _stamps(scratch)
            copy_cards(folder, scratch)
            write_card(scratch, draft, target, report, depth, str(folder), form)
            record = {"from": pretrained.fingerprint, "files": sorted(path.name for path in scratch.iterdir())}
            write_json(scratch / _MARKER, {"format_version": _FORMAT_VERSION, **record, "stamps": stamps})
        log.info("Exported to %s. Its %s has the command that serves it.", folder, CARD)
        if settings.push:
            write_card(folder, draft, target, report, depth, settings.push, form)
            try:
                _push(folder, settings.push, settings.private)
            finally:
                write_card(folder, draft, target, report, depth, str(folder), form)


def _report(named: str | None, draft: str, target: Pretrained) -> dict[str, Any]:
    """Return the report of this draft on this target, from the `named` folder or the draft's run; empty if none."""
    report = run_report(draft, named)[1]
    fits = bool(report) and was_measured_on(report, target)
    require(fits or not named, f"export.report is {named}, which holds no report of this draft on this target.")
    return with_verdict(report, report.get("min_speedup")) if fits else {}


def _require_replaceable(folder: Path, pretrained: Pretrained) -> None:
    """Refuse to overwrite `folder` if it holds anything but an earlier export of the same draft, as it was written."""
    record = read_json(folder / _MARKER, _FORMAT_VERSION) if (folder / _MARKER).exists() else {}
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


def _write(
    folder: Path,
    form: str,
    settings: ExportConfig,
    pretrained: Pretrained,
    draft: Traits,
    target: Pretrained,
    depth: int,
    tuned: Speculation | None,
) -> None:
    if form == "gguf":
        from distill.formats.gguf_file import export_gguf  # Only this format needs the gguf package.

        draft_dtype = tuned.dtype if tuned and settings.dtype == "auto" else None
        export_gguf(folder, pretrained, draft, target, settings.dtype, settings.target, draft_dtype)
    elif form == "speculators":
        write_speculators(folder, pretrained, draft, target, depth)
    else:
        write_native(folder, pretrained, draft, target)
    if form != "gguf" and target.base and settings.target:
        write_merged(folder / MERGED, target)
    (pretrained if draft.standalone else target).copy_tokenizer(folder)
    for path in filter(None, map(pretrained.file, (ORIGIN_FILE, *_UNPUBLISHED))):
        if os.access(path, os.R_OK):
            shutil.copy(path, folder / path.name)


def _push(folder: Path, name: str, private: bool) -> None:
    from huggingface_hub import HfApi

    card = (folder / CARD).read_text(errors="replace")
    require(redacted(card) == card, f"Your text in {folder / CARD} holds a key or a token. Remove it to push.")
    try:
        api = HfApi()
        api.create_repo(name, private=private, exist_ok=True)
        require(not private or api.repo_info(name).private, "it is public. Set export.private=false to push anyway.")
        kept = ["target.gguf", f"{MERGED}/*", "README.*.md", *_UNPUBLISHED]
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
