"""Turns a composed config into checked objects, or says what is wrong with it."""

import dataclasses
import difflib
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from conf.schema import Config
from distill.drafters.recipe import Recipe
from distill.errors import UserError, first_line, require
from distill.objectives.base import Objective


def to_config(composed: DictConfig) -> Config:
    # Merged afresh, since Hydra lets `+misspelt=1` past the schema.
    config: Any = OmegaConf.to_object(_merge(Config, OmegaConf.to_container(composed, resolve=True)))
    config.drafter = _build(config.drafter, "drafter", Recipe)
    config.objective = _build(config.objective, "objective", Objective)
    return config


def _merge(schema: type, values: Any, section: str = "") -> Any:
    try:
        return OmegaConf.merge(OmegaConf.structured(schema), values)
    except OmegaConfBaseException as error:
        raise UserError(explain(error, section)) from error


def _build(node: Any, section: str, kind: type) -> Any:
    """The dataclass that `_target_` names is the schema of the keys beside it."""
    require(
        isinstance(node, dict) and "_target_" in node,
        f"Choose it with {section}=<name>, or `override /{section}: <name>` under an experiment's defaults.",
    )
    try:
        schema = get_class(node["_target_"])
    except (ImportError, ValueError) as error:
        raise UserError(
            f"{section}._target_ is {node['_target_']}, which cannot be imported. Is it on the path?"
        ) from error
    require(issubclass(schema, kind), f"{section}._target_ must name a subclass of {kind.__module__}.{kind.__name__}.")
    merged = _merge(schema, {key: value for key, value in node.items() if key != "_target_"}, section)
    built: Any = OmegaConf.to_object(merged)
    for field, parts in vars(built).items():  # Such as the terms of a mix.
        for name, part in parts.items() if isinstance(parts, dict) else ():
            if isinstance(part, dict) and "_target_" in part:
                parts[name] = _build(part, f"{section}.{field}.{name}", kind)
    return built


def explain(error: OmegaConfBaseException, section: str = "") -> str:
    key = ".".join(part for part in (section, error.full_key) if part)
    if key == "experiment":
        return "The experiment would change nothing: its file must begin with the line `# @package _global_`."
    if not isinstance(error, ConfigKeyError | ConfigAttributeError):
        return f"{key or 'The config'} has an impossible value: {first_line(error)}"
    schema = error.object_type
    known = [field.name for field in dataclasses.fields(schema)] if schema and dataclasses.is_dataclass(schema) else []
    close = difflib.get_close_matches(str(error.key), known, 1)
    hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}." if known else ""
    return f"There is no config key {key}. {hint or 'Add --cfg job to the command to list the keys.'}"


def check_user_files(choices: Mapping[str, str | None], folders: Sequence[Path]) -> None:
    """Refuse a chosen file of the user's that Hydra would pass over, or that sets nothing."""
    for group, name in choices.items():
        shipped = Path(str(files("conf"))) / group / f"{name}.yaml"
        for path in (folder / group / f"{name}.yaml" for folder in folders):
            if path.is_file() and path.resolve() != shipped.resolve():
                require(not shipped.is_file(), f"{path} would be ignored: a shipped {group} has that name. Rename it.")
                require(_sets_something(OmegaConf.to_container(OmegaConf.load(path))), f"{path} sets nothing.")


def _sets_something(node: Any) -> bool:
    if not isinstance(node, dict):
        return True
    return any(
        _sets_something(value) for key, value in node.items() if key != "defaults" or value not in ([], ["_self_"])
    )
