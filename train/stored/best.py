"""Checks a run's best/ before it is trusted, and restores it from the checkpoint that it was copied from."""

import filecmp
import itertools
import shutil
from pathlib import Path

from distill import UserError, atomic, log, read_json
from distill.checksums import has_checksum
from distill.drafters.checkpoint import weights_damage
from distill.drafters.tables import ORIGIN_FILE
from distill.run.leaks import HASHES_FILE, read_hashes
from distill.run.origin import record_selection
from distill.targets import Pretrained
from eval.report.card import copy_cards
from train.stored.resume import CHECKPOINTS


def restore_if_damaged(folder: Path) -> None:
    """Make sure that a run's selected draft is whole, or raise `UserError`. The damaged one is kept beside it."""
    best = folder / "best"
    if not (best.is_dir() and (folder / "selection.json").exists()):
        return
    selection = read_json(folder / "selection.json")
    checkpoint = folder / CHECKPOINTS / selection["checkpoint"]
    if not (reason := _damage(best, checkpoint)):
        return
    if not checkpoint.is_dir() or _damage(checkpoint, checkpoint):
        fix = f"Restore it from a copy, or delete {best} and repeat the command to train from the last saved state."
        raise UserError(f"{best} is damaged ({reason}), and its checkpoint is damaged or gone. {fix}")
    names = itertools.chain(["best.damaged"], (f"best.damaged-{number}" for number in itertools.count(2)))
    aside = next(folder / name for name in names if not (folder / name).exists())
    shutil.copytree(best, aside)
    with atomic(best, is_model=True) as scratch:
        shutil.copytree(checkpoint, scratch)
        copy_cards(best, scratch)
        if "lookup_weights" in selection:  # The first release stored no selection with the draft.
            record_selection(scratch, selection)
    log.warning("Warning: %s was damaged (%s). It is restored, and the damaged one is in %s.", best, reason, aside)


def _damage(draft: Path, checkpoint: Path) -> str | None:
    """Return what is wrong with a draft's files. Weights with no checksum must equal those of the checkpoint."""
    ours = (*checkpoint.glob("[!.]*"), *draft.glob("[!.]*.safetensors"), *draft.glob(ORIGIN_FILE))
    for name in sorted({"config.json", *(path.name for path in ours)}):
        path = draft / name
        original = checkpoint / name
        if not path.exists():
            return f"{name} is missing"
        if path.suffix == ".json" and not _parses(path):
            return f"{name} does not parse"
        if path.suffix == ".safetensors" and (reason := weights_damage(path)):
            return f"{name}: {reason}"
        if name == HASHES_FILE and read_hashes(path) is None:
            return f"{name} is not whole"
        is_unchecked = path.suffix == ".safetensors" and not has_checksum(path) and original.exists()
        if is_unchecked and not filecmp.cmp(path, original, shallow=False) and _is_measured(checkpoint):
            return f"{name} differs from the weights that were measured"
    return None


def _parses(path: Path) -> bool:
    try:
        return read_json(path) is not None
    except UserError:
        return False


def _is_measured(checkpoint: Path) -> bool:
    """Return whether the run's report is about a checkpoint's weights, so that it is the copy that has changed."""
    path = checkpoint.parents[1] / "report.json"
    identity = read_json(path).get("draft_identity") if path.exists() and _parses(path) else None
    return bool(identity and identity["fingerprint"] == Pretrained(str(checkpoint)).fingerprint)
