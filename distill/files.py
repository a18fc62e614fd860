"""Writes files so that a crash cannot leave them half done, and hashes content."""

import hashlib
import json
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from distill.errors import UserError

_FREE_SPACE = "Earlier saves are whole: free some space, and repeat the command."


def digest(value: Any) -> str:
    """Return a stable hash of any value that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    blob = path.resolve().name
    if re.fullmatch("[0-9a-f]{64}", blob):  # The hub's cache names large files by their hash.
        return blob
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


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
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    replaced = scratch.with_suffix(".replaced")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            yield scratch
            for file in (scratch, *scratch.rglob("*")):  # Sync, or a crash could leave the name without the content.
                if file.is_file():
                    with file.open("rb") as written:
                        os.fsync(written.fileno())
            if path.is_dir():  # A rename cannot overwrite a folder.
                path.rename(replaced)
            scratch.replace(path)
        remove(replaced)
    finally:
        remove(scratch)


@contextmanager
def writing(path: Path, fix: str = _FREE_SPACE) -> Iterator[None]:
    """Turn a full disk or quota inside the block into a `UserError` that names `path`."""
    try:
        yield
    except (OSError, SafetensorError) as error:
        if not re.search("No space left|quota exceeded|File too large", str(error), re.IGNORECASE):
            raise
        raise UserError(f"There is no room to write {path}. {fix}") from error


def remove_leftovers(folder: Path, older_than: float = 0) -> None:
    """Delete the scratch files of killed jobs. `older_than`, in seconds, spares those that a live job may still use."""
    for path in folder.glob(".*"):
        if re.fullmatch(r"\.([0-9a-f]{32}\.(partial|replaced)|tmp[0-9A-Za-z]{6})", path.name):  # Or safetensors' own.
            with suppress(OSError):
                if not older_than or time.time() - path.stat().st_mtime > older_than:
                    remove(path)


def write_text(path: Path, text: str) -> None:
    """Write a UTF-8 file atomically."""
    with atomic(path) as scratch:
        scratch.write_text(text, encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2, allow_nan=False) + "\n")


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
