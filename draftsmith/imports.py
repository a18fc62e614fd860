"""Imports our packages, whose common names a user's own train.py or eval.py would otherwise hide."""

import importlib
import sys
from pathlib import Path
from types import ModuleType

_ROOT = Path(__file__).parents[1]


def import_ours(module: str) -> ModuleType:
    """Import one of our modules, after binding the names of the packages that it needs to our own."""
    sys.path.insert(0, str(_ROOT))
    try:
        for package in _needed_packages(module):
            found = getattr(importlib.import_module(package), "__file__", None)
            if not found or Path(found).resolve() != (_ROOT / package / "__init__.py").resolve():
                raise ImportError(f"Draftsmith needs the name {package!r}, which {found or 'a folder'} has. Rename it.")
    finally:
        sys.path.remove(str(_ROOT))
    return importlib.import_module(module)


def _needed_packages(module: str) -> list[str]:
    """Return no more than the module imports, so that a user's program keeps the other names."""
    package = module.partition(".")[0]
    if package == "distill" or module == "conf.help":
        return [package]
    if package == "conf" or module == "draftsmith.speculator":
        return ["distill", "conf", "eval"]
    return ["distill", "conf", "eval", "train"]
