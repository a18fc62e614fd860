"""Turns a composed config into checked objects, or says what is wrong with it."""

import dataclasses
import difflib
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from conf.runs import flatten
from conf.schema import Config
from distill import UserError, first_line, require
from distill.drafters import Recipe
from distill.objectives.base import Objective

PACKAGE_HEADER = "In an experiment's file, `# @package _global_` must be the first line, even before a `---`."


def to_config(composed: DictConfig) -> Config:
    """Build a checked `Config`. The values are merged with the schema again, as Hydra lets `+misspelt=1` through."""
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
    """Build the recipe or objective that `_target_` names. Its dataclass is the schema of the other keys in `node`."""
    fix = f"Choose it with {section}=<name>, or `override /{section}: <name>` under an experiment's defaults."
    require(isinstance(node, dict) and "_target_" in node, fix)
    if "" not in sys.path:  # Unlike `python -m`, a script does not look in the current folder.
        sys.path.append("")
    try:
        schema = get_class(node["_target_"])
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        fix = "Install its package, or put it in the current folder." * isinstance(cause, ImportError)
        fault = f"{section}._target_ is {node['_target_']}, which cannot be imported: {first_line(cause)}"
        raise UserError(f"{fault}\n{fix or 'HYDRA_FULL_ERROR=1 shows where.'}") from error
    require(issubclass(schema, kind), f"{section}._target_ must name a subclass of {kind.__module__}.{kind.__name__}.")
    plain = (node.keys() & vars(schema).keys()) - {field.name for field in dataclasses.fields(schema)}
    require(not plain, f"{', '.join(plain)} is no field of {schema.__name__}. It needs a type, and @dataclass.")
    merged = _merge(schema, {key: value for key, value in node.items() if key != "_target_"}, section)
    built: Any = OmegaConf.to_object(merged)
    for field, parts in vars(built).items():  # Such as the terms of a mix.
        for name, part in parts.items() if isinstance(parts, dict) else ():
            if isinstance(part, dict) and "_target_" in part:
                parts[name] = _build(part, f"{section}.{field}.{name}", kind)
    return built


def explain(error: OmegaConfBaseException, section: str = "") -> str:
    """Return a message for an OmegaConf error that names the key and, if it is unknown, suggests a close one."""
    key = ".".join(part for part in (section, error.full_key) if part)
    if key == "experiment":
        return f"The experiment would change nothing. {PACKAGE_HEADER}"
    if not isinstance(error, ConfigKeyError | ConfigAttributeError):
        return f"{key or 'The config'} has an impossible value: {first_line(error)}"
    schema = error.object_type
    fields = dataclasses.fields(schema) if schema and dataclasses.is_dataclass(schema) else ()
    known = [field.name for field in fields if not field.metadata.get("omegaconf_ignore")]
    close = difflib.get_close_matches(str(error.key), known, 1)
    hint = f"Did you mean {close[0]}?" if close else f"The keys there are: {', '.join(known)}." if known else ""
    return f"There is no config key {key}. {hint or 'Add --cfg job to the command to list the keys.'}"


def check_user_files(choices: Mapping[str, str | None], folders: Sequence[Path]) -> set[str]:
    """Return the keys that the user's chosen files set. Refuse one that Hydra would skip, or that sets nothing."""
    given = set()
    for group, name in choices.items():
        shipped = Path(str(files("conf"))) / group / f"{name}.yaml"
        for path in (folder / group / f"{name}.yaml" for folder in folders):
            if path.is_file() and path.resolve() != shipped.resolve():
                require(not shipped.is_file(), f"{path} would be ignored: a shipped {group} has that name. Rename it.")
                content = flatten(OmegaConf.to_container(OmegaConf.load(path))).items()
                keys = {key for key, value in content if key != "defaults" or value not in ([], ["_self_"])}
                require(keys, f"{path} sets nothing.")
                given |= keys | {f"{group}.{key}" for key in keys}  # Its keys lie at the root, or in its group.
    return given
