"""Saves tensors with a checksum, and finds the stored files and folders that have been damaged since.

A checksum is in the file's own metadata. So it travels with the weights, and a file that a user saves anew loses it
instead of failing it.
"""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.errors import UserError, first_line, require
from distill.files import FORMAT_VERSION, atomic, digest, read_json

HASHES_FILE = "training_prompts.npy"  # Not safetensors, which an engine would load as weights.
_METADATA = b'{"__metadata__":'
_OUR_KEYS = {"checksum", "format_version"}


def save_with_checksum(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
    """Write a safetensors file atomically. Equal content gives equal bytes, and the umask decides who may read it."""
    metadata = metadata | {"format_version": str(FORMAT_VERSION)}
    metadata["checksum"] = _tensors_checksum(metadata, (tensors[name] for name in sorted(tensors)))
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        save_file(tensors, scratch, metadata)  # It makes the file private, and orders the metadata at random.
        scratch.chmod(mode)
        with scratch.open("r+b") as file:
            if file.read(8 + len(_METADATA)).endswith(_METADATA):  # The same entries, sorted, take the same room.
                file.write(json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def save_weights(path: Path, tensors: dict[str, Tensor]) -> None:
    save_with_checksum(path, tensors, {"format": "pt"})


def add_checksums(folder: Path) -> None:
    """Give a checksum to the weights in a folder, where another library or a user's own family wrote them."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if _OUR_KEYS.isdisjoint(metadata):
            save_with_checksum(path, load_file(path), {"format": "pt"} | metadata)


def folder_checksum(folder: Path) -> str:
    """Return the checksum of the files directly in a folder, for `find_damage` to compare with later."""
    return _checksum(block for path in sorted(folder.glob("*")) if path.is_file() for block in _blocks(path))


def has_checksum(path: Path) -> bool:
    try:
        with safe_open(path, "pt") as file:
            return (file.metadata() or {}).keys() >= _OUR_KEYS
    except (SafetensorError, OSError):
        return False


def find_damage(path: Path, *, checksum: str | None = None, needs_checksum: bool = False) -> str | None:
    """Return why a stored file or folder is damaged, or None if it is whole.

    A folder is compared with the `checksum` that was noted for it. Without one, each file answers for itself.
    Tensors that other tools or the first release saved have no checksum, and pass unless the file `needs_checksum`.
    """
    if not path.exists():
        return "it is missing"
    if checksum is not None:
        return None if folder_checksum(path) == checksum else "its checksum fails"
    if path.is_dir():
        reasons = ((file.name, find_damage(file)) for file in sorted(path.glob("[!.]*")))
        return next((f"{name}: {reason}" for name, reason in reasons if reason), None)
    if path.suffix == ".safetensors":
        return _tensors_damage(path, needs_checksum)
    if path.suffix == ".json":
        return _json_damage(path)
    if path.name == HASHES_FILE:
        return _hashes_damage(path)
    return None


def _tensors_damage(path: Path, needs_checksum: bool) -> str | None:
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            if not metadata.keys() >= _OUR_KEYS:
                return "it has no checksum" if needs_checksum else None
            require(int(metadata["format_version"]) <= FORMAT_VERSION, f"{path} needs a newer Draftsmith. Upgrade.")
            stored = metadata.pop("checksum")
            is_whole = stored == _tensors_checksum(metadata, map(file.get_tensor, sorted(file.keys())))
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        return first_line(error)
    return None if is_whole else "its checksum fails"


def _json_damage(path: Path) -> str | None:
    """Check that a JSON object parses, and that the held-out prompts match the digest that is stored with them."""
    try:
        record = read_json(path)
    except UserError:
        return "it does not parse"
    is_whole = path.name != "prompts.json" or record.get("checksum") == digest(record.get("kept"))
    return None if is_whole else "its checksum fails"


def _hashes_damage(path: Path) -> str | None:
    """Check an array of hashes. Its format has no room for a checksum, but the hashes are stored in ascending order."""
    try:
        hashes = np.load(path)
    except (ValueError, EOFError, SyntaxError, PermissionError) as error:
        return first_line(error)
    is_whole = hashes.dtype == np.uint64 and hashes.ndim == 1 and (hashes[1:] > hashes[:-1]).all()
    return None if is_whole else "it holds no ascending hashes"


def _tensors_checksum(metadata: dict[str, str], tensors: Iterable[Tensor]) -> str:
    def parts() -> Iterable[bytes | memoryview]:
        yield json.dumps(metadata, sort_keys=True).encode()
        for tensor in filter(Tensor.numel, tensors):
            yield tensor.reshape(-1).view(torch.uint8).numpy().data

    return _checksum(parts())


def _blocks(path: Path) -> Iterable[bytes]:
    with path.open("rb") as file:
        while block := file.read(1 << 24):
            yield block


def _checksum(parts: Iterable[bytes | memoryview]) -> str:
    value = 0
    for part in parts:
        value = zlib.crc32(part, value)
    return f"{value:08x}"
