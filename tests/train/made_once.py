"""Lets many tests start from the same stored run, which is trained for the first of them alone."""

import shutil
from pathlib import Path


def made_once(tmp_path_factory, name, make):
    """Fill the current folder with what `make` writes there, or with a copy of what it wrote for an earlier test."""
    kept = tmp_path_factory.getbasetemp() / name
    if kept.exists():
        shutil.copytree(kept, Path(), dirs_exist_ok=True)
    else:
        make()
        shutil.copytree(Path(), kept)
