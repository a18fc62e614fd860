"""Composes a config outside the command line, and raises each mistake in it as a `UserError`."""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.global_hydra import GlobalHydra
from omegaconf import OmegaConf, open_dict

from conf.entry import MISTAKES, checked_config, error_message, quote_override
from conf.schema import Config
from distill import UserError, require
from distill.run import ranks


def compose_config(overrides: Sequence[str], values: Mapping[str, Any] | None = None) -> Config:
    """Compose a config from a command's arguments, then set `values` by their dotted keys."""
    require(all(isinstance(each, str) for each in overrides), 'Pass each override as a string, such as "seed=1".')
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?", type=lambda path: Path(path).expanduser().absolute())
    options, rest = parser.parse_known_args(overrides)
    flags = [each for each in rest if each.startswith("-")]
    require(not flags, f"{' '.join(flags)} works on the command line only. For a sweep, call the function in a loop.")
    if options.config_dir:
        require(options.config_dir.is_dir(), f"--config-dir is {options.config_dir}, which is no folder.")
        rest.append("hydra.searchpath=['file://{}']".format(str(options.config_dir).replace("'", "\\'")))
    with _own_hydra():
        composed = compose("config", list(map(quote_override, rest)), return_hydra_config=True)
    with open_dict(composed):
        hydra_settings = composed.pop("hydra")
    for key, value in (values or {}).items():
        OmegaConf.update(composed, key, str(value) if isinstance(value, Path) else value, force_add=True)
    config = checked_config(composed, hydra_settings)
    config.given |= set(values or ())
    return config


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Set Hydra up for our configs, and restore it afterwards, since the caller may be a Hydra application too."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


@contextmanager
def user_errors() -> Iterator[None]:
    """Raise whatever a command would print as a short message as a `UserError` with that message."""
    try:
        with ranks.lost_ranks():
            yield
    except UserError:
        raise
    except MISTAKES as error:
        raise UserError(error_message(error)) from error
