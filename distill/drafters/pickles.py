"""Reads the files of torch.save that drafts from elsewhere come with."""

import pickle
from pathlib import Path
from typing import Any

import torch


def unpickled(path: Path) -> Any:
    """Return a file's content, or None if it is damaged or holds code. `weights_only` runs none of that code."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        return None
