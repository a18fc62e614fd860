"""Saves tensors with a checksum in the file's own metadata, and finds the files that have been damaged since.

A file that someone saves anew with other tools has no checksum, like one from before there were checksums. Both open.
"""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from distill.errors import first_line, require
from distill.files import atomic

FORMAT_VERSION = 1
_METADATA = b'{"__metadata__":'


def save_with_checksum(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], version: int) -> None:
    """Write a safetensors file atomically. Equal content gives equal bytes, and the umask decides who may read it."""
    metadata = metadata | {"format_version": str(version)}
    metadata["checksum"] = _checksum(metadata, (tensors[name] for name in sorted(tensors)))
    with atomic(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        save_file(tensors, scratch, metadata)  # It makes the file private, and orders the metadata at random.
        scratch.chmod(mode)
        with scratch.open("r+b") as file:
            if file.read(8 + len(_METADATA)).endswith(_METADATA):  # The same entries, sorted, take the same room.
                file.write(json.dumps(metadata, sort_keys=True, separators=(",", ":"), ensure_ascii=False).encode())


def save_weights(path: Path, tensors: dict[str, Tensor]) -> None:
    save_with_checksum(path, tensors, {"format": "pt"}, FORMAT_VERSION)


def add_checksums(folder: Path) -> None:
    """Give a checksum to the weights in a folder, where another library or a user's own family wrote them."""
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
        if metadata.keys().isdisjoint(("checksum", "format_version")):
            save_with_checksum(path, load_file(path), {"format": "pt"} | metadata, FORMAT_VERSION)


def has_checksum(path: Path) -> bool:
    with safe_open(path, "pt") as file:
        return {"checksum", "format_version"} <= (file.metadata() or {}).keys()


def find_damage(path: Path, newest_format: int, needs_checksum: bool = True) -> str | None:
    """Return why a safetensors file is damaged, or None if it is whole."""
    try:
        if not needs_checksum and not has_checksum(path):
            return None
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            require(int(metadata["format_version"]) <= newest_format, f"{path} needs a newer Draftsmith. Upgrade.")
            is_whole = metadata.pop("checksum") == _checksum(metadata, map(file.get_tensor, sorted(file.keys())))
        return None if is_whole else "its checksum fails"
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        return first_line(error)


def _checksum(metadata: dict[str, str], tensors: Iterable[Tensor]) -> str:
    value = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for tensor in filter(Tensor.numel, tensors):
        value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
