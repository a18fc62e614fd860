"""Writes that a crash cannot leave half done, and content keys."""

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


def digest(value: Any) -> str:
    """A stable key for anything that JSON can hold."""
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
            for file in (scratch, *scratch.rglob("*")):  # Or a node that dies could leave the name without the content.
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
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        if not re.search("No space left|quota exceeded|File too large", str(error), re.IGNORECASE):
            raise
        raise UserError(
            f"There is no room to write {path}. Earlier saves are whole: free some space, and repeat the command."
        ) from error


def remove_leftovers(folder: Path, older_than: float = 0) -> None:
    """What `atomic` was writing when its job was killed. Another job's may still grow, unless they are old."""
    for path in folder.glob(".*"):
        if re.fullmatch(r"\.([0-9a-f]{32}\.(partial|replaced)|tmp[0-9A-Za-z]{6})", path.name):  # Or safetensors' own.
            with suppress(OSError):
                if not older_than or time.time() - path.stat().st_mtime > older_than:
                    remove(path)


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
