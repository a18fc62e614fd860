"""Draftsmith's Python interface. docs/reference.md describes it.

`__init__.pyi` lists its names, for type checkers and for this file. Each is imported on first use, so that
`import draftsmith` does not wait for torch.
"""

import ast
from pathlib import Path
from typing import Any

from draftsmith.imports import import_ours

_STUB = ast.parse(Path(__file__).with_suffix(".pyi").read_text())
_MODULES = {alias.name: line.module for line in _STUB.body if isinstance(line, ast.ImportFrom) for alias in line.names}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'draftsmith' has no attribute {name!r}")
    return getattr(import_ours(_MODULES[name]), name)


def __dir__() -> list[str]:
    return __all__
