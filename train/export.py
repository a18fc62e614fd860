"""`python -m train.export draft=D format=gguf`: a draft in another format, with its model card."""

import logging
import shutil
from pathlib import Path
from typing import Any

from conf import ranks
from conf.entry import run_command
from conf.runs import open_run
from conf.schema import Config
from distill.checkpoint import open_draft
from distill.drafters.block_config import BlockLayout
from distill.drafters.loading import LOOKUP, require_loadable
from distill.drafters.saved import Traits, saved_traits
from distill.errors import UserError, first_line, require
from distill.files import atomic, read_json, write_json
from distill.pretrained import Pretrained
from eval.inputs import open_target
from eval.report.provenance import ORIGIN_FILE, is_on, run_report
from eval.run import drafts_of, with_target_of
from eval.serving.limits import limits
from train.formats.card import CARD, write_card
from train.formats.native import write_native
from train.formats.speculators import write_speculators

log = logging.getLogger(__name__)

_MARKER, _FORMAT_VERSION = "export.json", 1


def export(config: Config) -> None:
    drafts, form = drafts_of(config), config.format
    require(len(drafts) == 1 and drafts != [LOOKUP], "Export takes one draft with weights. Pass draft=<folder>.")
    require(ranks.count() == 1, "Export is one process. Start it without torchrun.")
    config = with_target_of(drafts, config)
    target, source = open_target(config), open_draft(drafts[0])[0]
    draft, report = saved_traits(drafts[0], target), _report(config, drafts[0], target)
    depth = _depth(config, draft, report.get("depth"))
    for engine in filter(None, {"llama.cpp" if form == "gguf" else None, config.serve.engine}):
        found = limits(engine, draft, target, depth)
        require(not found.refused, f"{engine} cannot serve {'; nor '.join(found.refused)}.")
        for text in found.ignored:
            log.warning("Warning: %s ignores %s.", engine, text)
    if config.dry_run:
        return
    require_loadable(drafts[0], target)
    with open_run(config, "export") as run:
        folder = run.absolute() / form
        _require_replaceable(folder, source)
        with atomic(folder) as scratch:
            scratch.mkdir()
            _write(scratch, config, source, draft, target, depth)
            write_card(scratch, draft, target, report, depth, str(folder), form)
            record = {"from": source.fingerprint, "files": sorted(path.name for path in scratch.iterdir())}
            write_json(scratch / _MARKER, {"format_version": _FORMAT_VERSION} | record)
        log.info("Exported to %s. Its %s has the command that serves it.", folder, CARD)
        if config.export.push:
            write_card(folder, draft, target, report, depth, config.export.push, form)
            try:
                _push(folder, config.export.push, config.export.private)
            finally:
                write_card(folder, draft, target, report, depth, str(folder), form)


def _report(config: Config, draft: str, target: Pretrained) -> dict[str, Any]:
    """The figures for the card, if there are any of this draft on this target."""
    named = config.export.report
    report = run_report(draft, named)[1]
    fits = bool(report) and is_on(report, target)
    require(fits or not named, f"export.report is {named}, which holds no report of this draft on this target.")
    return report if fits else {}


def _require_replaceable(folder: Path, source: Pretrained) -> None:
    """Only by the same draft's export, and only if nothing else lies there."""
    record = read_json(folder / _MARKER, _FORMAT_VERSION) if (folder / _MARKER).exists() else {}
    ours = {_MARKER, *record.get("files", ())} if record.get("from") == source.fingerprint else set()
    others = [folder.name] if folder.is_file() else sorted({path.name for path in folder.glob("*")} - ours)
    require(not others, f"{folder} holds {', '.join(others[:3])}, which would be overwritten. Choose another run.dir.")


def _depth(config: Config, draft: Traits, selected: int | None) -> int:
    """The one that is asked for, else the one that the run selected, else what a block was trained for."""
    if len(config.eval.depths) == 1:
        return config.eval.depths[0]
    layout = draft.layout
    return selected or (layout.block_size - 1 + layout.from_anchor if isinstance(layout, BlockLayout) else 3)


def _write(folder: Path, config: Config, source: Pretrained, draft: Traits, target: Pretrained, depth: int) -> None:
    if config.format == "gguf":
        _write_gguf(folder, config, source, draft, target)
    elif config.format == "speculators":
        write_speculators(folder, source, draft, target, depth)
    else:
        write_native(folder, source, draft, target)
    (source if draft.family == "lm" else target).copy_tokenizer(folder)
    if origin := source.file(ORIGIN_FILE):
        shutil.copyfile(origin, folder / ORIGIN_FILE)


def _write_gguf(folder: Path, config: Config, source: Pretrained, draft: Traits, target: Pretrained) -> None:
    from train.formats.gguf_file import write_gguf  # Only this format needs the package.
    from train.formats.gguf_models import Model

    write_gguf(folder / "draft.gguf", Model.of_draft(source, draft, target), config.export.dtype)
    if config.export.target:
        try:
            model = Model.standalone(target, target)
            model.metadata()
        except UserError as reason:
            log.warning("Warning: only the draft is written. %s", reason)
        else:
            write_gguf(folder / "target.gguf", model, config.export.dtype)


def _push(folder: Path, name: str, private: bool) -> None:
    from huggingface_hub import HfApi

    try:
        api = HfApi()
        api.create_repo(name, private=private, exist_ok=True)
        require(not private or api.repo_info(name).private, "it is public. Set export.private=false to push anyway.")
        api.upload_folder(repo_id=name, folder_path=folder, ignore_patterns=["target.gguf"])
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
