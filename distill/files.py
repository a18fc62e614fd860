"""Writes files whole, with no secret in them and no wider readership than their sources, and hashes content."""

import hashlib
import json
import os
import re
import shutil
import stat
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from distill.errors import UserError
from distill.secrets import redacted

FORMAT_VERSION = 1  # Of every file that Draftsmith stores.
_FREE_SPACE = "Earlier saves are whole: free some space, and repeat the command."
# The groups that may read new files besides their owner; None if everyone may.
_readers: ContextVar[frozenset[int] | None] = ContextVar("readers", default=None)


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
def as_private_as(paths: Iterable[Path]) -> Iterator[None]:
    """Inside the block, keep new files from the group and from others, where those cannot read all the `paths`."""
    groups = _readers.get()
    for path in paths:
        own = _find_readers(path)
        if own is not None:
            groups = own if groups is None else groups & own
    with _set_readers(groups):
        yield


def _find_readers(path: Path) -> frozenset[int] | None:
    """Return the groups that can reach and read a file besides its owner, or None if everyone can."""
    status = path.stat()
    folder_modes = [folder.stat().st_mode for folder in path.resolve().parents]
    if status.st_mode & stat.S_IROTH and all(mode & stat.S_IXOTH for mode in folder_modes):
        return None
    is_shared = status.st_mode & stat.S_IRGRP and all(mode & (stat.S_IXGRP | stat.S_IXOTH) for mode in folder_modes)
    return frozenset([status.st_gid] if is_shared else [])


@contextmanager
def _set_readers(groups: frozenset[int] | None) -> Iterator[None]:
    token = _readers.set(groups)
    try:
        yield
    finally:
        _readers.reset(token)


def keep_private(path: Path) -> None:
    """Take from a file or folder the permissions that `as_private_as` withholds."""
    groups = _readers.get()
    if groups is not None:
        status = path.stat()
        withheld = stat.S_IRWXO if status.st_gid in groups else stat.S_IRWXO | stat.S_IRWXG
        path.chmod(status.st_mode & ~withheld)


@contextmanager
def atomic(path: Path, is_model: bool = False) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` once it is whole.

    It is kept as private as the prompts, unless it `is_model`: an engine may run as another user.
    """
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    replaced = scratch.with_suffix(".replaced")
    try:
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            with _set_readers(None if is_model else _readers.get()):  # This holds for the files inside it too.
                yield scratch
                keep_private(scratch)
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


def write_text(path: Path, text: str, verbatim: bool = False, is_model: bool = False) -> None:
    """Write a UTF-8 file atomically, without its secrets. Only a copy of prompts has to be `verbatim`."""
    with atomic(path, is_model) as scratch:
        scratch.write_text(text if verbatim else redacted(text), encoding="utf-8", errors="replace")


def write_json(path: Path, value: Any, verbatim: bool = False, is_model: bool = False) -> None:
    text = json.dumps(value if verbatim else redacted(value), indent=2, allow_nan=False)
    write_text(path, text + "\n", verbatim=True, is_model=is_model)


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
