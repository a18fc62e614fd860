"""Turns a composed config into checked objects, or says what is wrong with it."""

import dataclasses
import difflib
import sys
from collections.abc import Mapping, Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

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


class UserFiles(NamedTuple):
    keys: set[str]  # Those that the files set.
    presets: list[str]  # The entries of their defaults lists.


def read_user_files(choices: Mapping[str, str | None], folders: Sequence[Path]) -> UserFiles:
    """Return what the user's own chosen files set. Refuse one that Hydra would skip, or that sets nothing."""
    package = Path(str(files("conf")))
    shipped = (package / "shipped.txt").read_text().split()  # In a clone, users put their files beside ours.
    found = UserFiles(set(), [])
    waiting = list(choices.items())
    for group, name in waiting:
        is_shipped = f"{group}/{name}" in shipped
        for path in (folder / group / f"{name}.yaml" for folder in (*folders, package)):
            if not path.is_file() or (is_shipped and path.samefile(package / group / path.name)):
                continue
            require(not is_shipped, f"{path} would be ignored: a shipped {group} has that name. Rename it.")
            content = flatten(OmegaConf.to_container(OmegaConf.load(path)))
            defaults = [entry for entry in content.pop("defaults", ()) if entry != "_self_"]
            require(content or defaults, f"{path} sets nothing.")
            found.keys.update(content, (f"{group}.{key}" for key in content))  # They lie at the root, or in the group.
            for entry in defaults:
                if isinstance(entry, str):
                    waiting.append((group, entry.partition("@")[0]))
                pairs = {group: entry} if isinstance(entry, str) else entry
                found.presets.extend(f"{key.split()[-1].lstrip('/')}={value}" for key, value in pairs.items())
    return found
