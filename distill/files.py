"""Writes that a crash cannot leave half done, and content keys."""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from distill.errors import UserError


def digest(value: Any) -> str:
    """A stable key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def user_cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "draftsmith"


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    replaced = scratch.with_suffix(".replaced")
    try:
        yield scratch
        if path.is_dir():  # A rename cannot overwrite a folder.
            path.rename(replaced)
        scratch.replace(path)
        remove(replaced)
    finally:
        remove(scratch)


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(value, indent=2, allow_nan=False) + "\n", encoding="utf-8")


def read_json(path: Path, newest_format: int | None = None) -> dict[str, Any]:
    """Read a JSON object, refusing a `format_version` above `newest_format`."""
    try:
        value = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}") from error
    if not isinstance(value, dict):
        raise UserError(f"Cannot read {path}: it holds no JSON object.")
    if newest_format is not None and value.get("format_version", 1) > newest_format:
        raise UserError(f"{path} was written by a newer Draftsmith. Upgrade to open it.")
    return value
