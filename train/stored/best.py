"""Checks a run's best/ before it is trusted, and restores it from the checkpoint that it was copied from."""

import filecmp
import itertools
import shutil
from pathlib import Path

from distill import UserError, atomic, log
from distill.checksums import find_damage, has_checksum
from distill.drafters.tables import ORIGIN_FILE
from distill.run import RunFolder
from distill.run.origin import record_selection
from distill.targets import Pretrained
from eval.report.card import copy_cards


def restore_if_damaged(folder: Path) -> None:
    """Make sure that a run's selected draft is whole, or raise `UserError`. The damaged one is kept beside it."""
    run = RunFolder(folder)
    best = run.best
    selection = run.read("selection.json") if best.is_dir() else {}
    if not selection:
        return
    checkpoint = run.checkpoints / selection["checkpoint"]
    reason = _find_damage_in_best(run, checkpoint)
    if not reason:
        return
    if find_damage(checkpoint) or find_damage(checkpoint / "config.json"):
        fix = f"Restore it from a copy, or delete {best} and repeat the command to train from the last snapshot."
        raise UserError(f"{best} is damaged ({reason}), and its checkpoint is damaged or gone. {fix}")
    names = itertools.chain(["best.damaged"], (f"best.damaged-{number}" for number in itertools.count(2)))
    aside = next(folder / name for name in names if not (folder / name).exists())
    shutil.copytree(best, aside)
    with atomic(best, is_model=True) as scratch:
        shutil.copytree(checkpoint, scratch)
        copy_cards(best, scratch)
        record_selection(scratch, selection)
    log.warning("Warning: %s was damaged (%s). It is restored, and the damaged one is in %s.", best, reason, aside)


def _find_damage_in_best(run: RunFolder, checkpoint: Path) -> str | None:
    """Check the files that belong to the draft, and none that a user has put beside them."""
    ours = [*checkpoint.glob("[!.]*"), *run.best.glob("[!.]*.safetensors"), *run.best.glob(ORIGIN_FILE)]
    for name in sorted({"config.json", *(path.name for path in ours)}):
        if reason := find_damage(run.best / name):
            return f"{name}: {reason}"
    # Weights with no checksum have to be those that the report is about, if the checkpoint's are.
    for original in checkpoint.glob("*.safetensors"):
        copy = run.best / original.name
        if not has_checksum(copy) and not filecmp.cmp(copy, original, shallow=False) and _was_tested(run, checkpoint):
            return f"{copy.name} differs from the weights that were measured"
    return None


def _was_tested(run: RunFolder, checkpoint: Path) -> bool:
    """Return whether the run's report is about a checkpoint's weights."""
    identity = None if find_damage(run.path / "report.json") else run.read("report.json").get("draft_identity")
    return bool(identity and identity["fingerprint"] == Pretrained(str(checkpoint)).fingerprint)
