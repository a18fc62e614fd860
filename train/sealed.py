"""Safetensors files with a version and a checksum, so that damage shows before anything is built on them."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.errors import first_line, require
from distill.files import atomic


def seal(path: Path, tensors: dict[str, Tensor], metadata: dict[str, str], version: int) -> None:
    metadata = metadata | {"format_version": str(version)}
    checksum = _checksum(metadata, (tensors[name] for name in sorted(tensors)))
    with atomic(path) as scratch:
        save_file(tensors, scratch, metadata | {"checksum": checksum})


def damage(path: Path, newest_format: int) -> str | None:
    """Why the file is not whole, if it is not."""
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            require(int(metadata["format_version"]) <= newest_format, f"{path} needs a newer Draftsmith. Upgrade.")
            is_whole = metadata.pop("checksum") == _checksum(metadata, map(file.get_tensor, sorted(file.keys())))
        return None if is_whole else "its checksum fails"
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        return first_line(error)


def _checksum(metadata: dict[str, str], tensors: Iterable[Tensor]) -> str:
    value = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for tensor in tensors:
        value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"
