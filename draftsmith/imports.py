"""Imports our packages, whose common names a user's own train.py or eval.py would otherwise hide."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).parents[1]
_WITHOUT_TRAIN = ("distill", "conf", "eval")


def import_ours(name: str) -> ModuleType:
    """Import one of our modules. Only those that need `train` take that name."""
    needed: tuple[str, ...] = ("distill",) if name.startswith("distill.") else _WITHOUT_TRAIN
    needed += ("train",) * (name.startswith("train.") or name in ("eval.plan", "draftsmith.commands"))
    sys.path.insert(0, str(_ROOT))
    try:
        for package in needed:
            found = getattr(importlib.import_module(package), "__file__", None)
            if not found or Path(found).resolve() != (_ROOT / package / "__init__.py").resolve():
                raise ImportError(f"Draftsmith needs the name {package!r}, which {found or 'a folder'} has. Rename it.")
    finally:
        sys.path.remove(str(_ROOT))
    return importlib.import_module(name)
