"""Composes a config from overrides and YAML files, and turns it into checked objects."""

import argparse
import dataclasses
import difflib
import functools
import os
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.utils import get_class
from omegaconf import DictConfig, OmegaConf, open_dict
from omegaconf.errors import ConfigAttributeError, ConfigKeyError, OmegaConfBaseException

from conf.extend import extend_run
from conf.keys import flatten, recipes_and_objectives
from conf.overrides import split_overrides
from conf.schema import Config, ServeConfig, key_names
from conf.traffic import drop_experiments_data, fit_test_to_load
from distill import UserError, first_line, require
from distill.drafters import Recipe
from distill.engines import engines
from distill.objectives.base import Objective

PACKAGE_HEADER = "In an experiment's file, `# @package _global_` must be the first line, even before a `---`."
# Keys that hold a path or a name.
_TEXT_KEYS = (
    r"draft|(?:target|drafter|server)\.model|drafter\.init|target\.revision|(?:data|eval)\.(?:path|split)"
    r"|data\.template|server\.url|serve\.baseline_url|export\.report|(?:run|cache)\.dir"
    r"|serve\.(?:command|model|args)|eval\.(?:incumbent|sibling)|run\.extend|live|refresh\.(?:server|restart)"
)
# Mappings that take any key.
_OPEN_KEYS = r"(?:(?:data|eval)\.fields|data\.template_args|server\.extra|target\.adapters)[.=]"
# They say where and why a job runs, so a run is the same with any choice among them.
_PLUGIN_GROUPS = ("hydra/launcher", "hydra/sweeper")


def _register_schemas() -> None:
    """Tell Hydra the keys and defaults of `Config`, and those of each shipped recipe and objective.

    A preset takes the latter with `/dataclass/Eagle3Recipe@_here_` in its defaults list, so that no file repeats them.
    """
    store = ConfigStore.instance()
    store.store(name="schema", node=Config)
    for kind in recipes_and_objectives():
        if kind.__module__.startswith("distill."):
            # Plain values, since a user's file that extends the preset may name a subclass with more keys.
            store.store(group="dataclass", name=kind.__name__, node=OmegaConf.to_container(OmegaConf.structured(kind)))


_register_schemas()


def compose_config(arguments: Sequence[str], values: Mapping[str, Any] | None = None) -> Config:
    """Compose a checked config from overrides and `--config-dir`, then set `values` by their dotted keys."""
    overrides = [quote_override(each) for each in _as_overrides(arguments)]
    with _own_hydra():
        composed = hydra.compose("config", overrides, return_hydra_config=True)
    with open_dict(composed):
        hydra_settings = composed.pop("hydra")
    for key, value in (values or {}).items():
        OmegaConf.update(composed, key, str(value) if isinstance(value, Path) else value, force_add=True)
    config = build_config(composed, hydra_settings)
    config.given |= set(values or ())
    return config


def _as_overrides(arguments: Sequence[str]) -> list[str]:
    """Turn `--config-dir` into an override, and refuse any other flag."""
    require(all(isinstance(each, str) for each in arguments), 'Pass each override as a string, such as "seed=1".')
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--config-dir", "-cd", nargs="?", type=lambda path: Path(path).expanduser().absolute())
    options, overrides = parser.parse_known_args(arguments)
    flags = [each for each in overrides if each.startswith("-")]
    require(not flags, f"{' '.join(flags)} works on the command line only. For a sweep, call the function in a loop.")
    if options.config_dir:
        require(options.config_dir.is_dir(), f"--config-dir is {options.config_dir}, which is no folder.")
        escaped = str(options.config_dir).replace("'", "\\'")
        overrides.append(f"hydra.searchpath=['file://{escaped}']")
    return overrides


def quote_override(argument: str) -> str:
    """Quote paths and names, which Hydra's grammar may refuse or read as numbers. A comma still means a sweep."""
    if re.match(_OPEN_KEYS, argument):
        return f"++{argument}"  # Hydra refuses a new key without a +.
    match = re.fullmatch(rf"({_TEXT_KEYS})=([^'\",$\\]+)", argument)
    if not match or re.fullmatch(r"null|\[.*\]|\{.*:.*\}", match[2]):
        return argument
    return f"{match[1]}='{match[2]}'"


def job_overrides(hydra_settings: Any) -> tuple[str, ...]:
    """Return a job's overrides without Hydra's own, and without the quotes that `quote_override` added."""
    return tuple(re.sub(r"='([^\s',]*)'$", r"=\1", override) for override in hydra_settings.overrides.task)


def _search_flags(hydra_settings: Any) -> tuple[str, ...]:
    """Return the words with which another command finds the user's own files, as this one did."""
    words = [each for each in hydra_settings.overrides.hydra if each.lstrip("+").startswith("hydra.searchpath=")]
    sources = hydra_settings.runtime.config_sources
    words += [f"--config-dir={source.path}" for source in sources if source.provider == "command-line"]
    name = hydra_settings.job.config_name
    return tuple(words if name == "config" else [*words, f"--config-name={name}"])


@contextmanager
def _own_hydra() -> Iterator[None]:
    """Set Hydra up for our configs, and restore it afterwards, since the caller may be a Hydra application too."""
    callers = GlobalHydra.instance().hydra
    GlobalHydra.instance().clear()
    try:
        with hydra.initialize_config_module("conf", version_base="1.3"):
            yield
    finally:
        GlobalHydra.instance().hydra = callers


def build_config(composed: DictConfig, hydra_settings: Any) -> Config:
    """Turn what Hydra composed into a checked config, which also knows what the user has set."""
    runtime = hydra_settings.runtime
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    file_keys, file_presets = _read_user_files(runtime.choices, folders)

    # The values meet the schema a second time, since Hydra lets `+misspelt=1` through.
    config: Config = _instantiate(Config, OmegaConf.to_container(composed, resolve=True))
    config.drafter = _build_choice(config.drafter, "drafter", Recipe)
    config.objective = _build_choice(config.objective, "objective", Objective)
    config.serve.engine = _engine_name(config.serve)

    config.overrides = job_overrides(hydra_settings)
    config.search_flags = _search_flags(hydra_settings)
    keys, presets = split_overrides(config.overrides)
    config.given = frozenset(file_keys | keys)
    config.presets = tuple(sorted([*file_presets, *presets]))

    if config.drafter.init and config.drafter.new_vocabulary is None and config.is_given("drafter.vocab_size"):
        config.drafter.new_vocabulary = True  # A preset's size, unlike the user's, is no reason to change a saved one.
    config.run.name = config.run.name or runtime.choices.get("experiment")
    config.wandb.group = config.wandb.group or os.environ.get("WANDB_RUN_GROUP") or None
    config = drop_experiments_data(config)
    return fit_test_to_load(extend_run(config) if config.run.extend else config)


@functools.cache
def _schema(kind: type) -> DictConfig:
    return OmegaConf.structured(kind)


def _instantiate(kind: type, values: Any, section: str = "") -> Any:
    """Build a dataclass from a mapping, whose keys and types are checked against its fields."""
    try:
        merged = OmegaConf.merge(_schema(kind), values)
    except OmegaConfBaseException as error:
        raise UserError(explain_key_error(error, section)) from error
    return OmegaConf.to_object(merged)


def _build_choice(node: Any, section: str, base: type) -> Any:
    """Build the recipe or objective that `_target_` names. Its dataclass is the schema of the other keys in `node`."""
    fix = f"Choose it with {section}=<name>, or `override /{section}: <name>` under an experiment's defaults."
    require(isinstance(node, dict) and "_target_" in node, fix)
    kind = _import_class(node["_target_"], section)
    require(issubclass(kind, base), f"{section}._target_ must name a subclass of {base.__module__}.{base.__name__}.")
    no_fields = (node.keys() & vars(kind).keys()) - {field.name for field in dataclasses.fields(kind)}
    require(not no_fields, f"{', '.join(no_fields)} is no field of {kind.__name__}. It needs a type, and @dataclass.")

    built = _instantiate(kind, {key: value for key, value in node.items() if key != "_target_"}, section)
    mappings = {field: value for field, value in vars(built).items() if isinstance(value, dict)}
    for field, parts in mappings.items():  # Such as the terms of a mix.
        for name, part in parts.items():
            if isinstance(part, dict) and "_target_" in part:
                parts[name] = _build_choice(part, f"{section}.{field}.{name}", base)
    return built


def _import_class(path: str, section: str) -> type:
    if "" not in sys.path:  # Unlike `python -m`, a script does not look in the current folder.
        sys.path.append("")
    try:
        return get_class(path)
    except (ImportError, ValueError) as error:
        cause = error.__cause__ or error
        if isinstance(cause, ImportError):
            fix = "Install its package, or put it in the current folder."
        else:
            fix = "HYDRA_FULL_ERROR=1 shows where."
        fault = f"{section}._target_ is {path}, which cannot be imported: {first_line(cause)}"
        raise UserError(f"{fault}\n{fix}") from error


def _engine_name(serve: ServeConfig) -> str | None:
    """Check `serve.engine`, and return the engine's own spelling of it. Any letter case and punctuation will do."""
    if serve.engine is None and not serve.launch:
        return None
    name = None
    if serve.engine is not None:
        spellings = {re.sub("[._-]", "", known): known for known in engines()}
        name = spellings.get(re.sub("[._-]", "", serve.engine.lower()))
        require(name, f"serve.engine is {serve.engine}; use one of {', '.join(engines())}.")
    servers = [known for known, engine in engines().items() if engine.has_server]
    require(name in servers or not serve.launch, f"serve.launch needs serve.engine: {', '.join(servers)}.")
    return name


def explain_key_error(error: OmegaConfBaseException, section: str = "") -> str:
    """Return a message for an OmegaConf error that names the key and, if it is unknown, suggests a close one."""
    key = ".".join(part for part in (section, error.full_key) if part)
    if key == "experiment":
        return f"The experiment would change nothing. {PACKAGE_HEADER}"
    if not isinstance(error, ConfigKeyError | ConfigAttributeError):
        return f"{key or 'The config'} has an impossible value: {first_line(error)}"
    known = key_names(error.object_type) if dataclasses.is_dataclass(error.object_type) else []
    close = difflib.get_close_matches(str(error.key), known, 1)
    if close:
        hint = f"Did you mean {close[0]}?"
    elif known:
        hint = f"The keys there are: {', '.join(known)}."
    else:
        hint = "Add --cfg job to the command to list the keys."
    return f"There is no config key {key}. {hint}"


def is_shipped(group: str, name: str | None) -> bool:
    """Return whether a preset is ours. Its folder does not tell, since in a clone users put their files beside ours."""
    return f"{group}/{name}" in (files("conf") / "shipped.txt").read_text().split()


def _read_user_files(choices: Mapping[str, str | None], folders: Sequence[Path]) -> tuple[set[str], list[str]]:
    """Return the keys that the user's own chosen files set, and the presets in their defaults lists."""
    keys = set[str]()
    presets = list[str]()
    # It grows by the files that these extend.
    waiting = [(group, name) for group, name in choices.items() if not group.startswith(_PLUGIN_GROUPS)]
    for group, name in waiting:
        for path in _user_files(group, name, folders):
            content = flatten(OmegaConf.to_container(OmegaConf.load(path)))
            defaults = [entry for entry in content.pop("defaults", ()) if entry != "_self_"]
            require(content or defaults, f"{path} sets nothing.")
            keys.update(content, (f"{group}.{key}" for key in content))  # They lie at the root, or in the group.
            for entry in defaults:
                if isinstance(entry, str):  # Another file of this group.
                    waiting.append((group, entry.partition("@")[0]))
                    presets.append(f"{group}={entry}")
                else:  # Such as `override /drafter: lm`.
                    presets.extend(f"{key.split()[-1].lstrip('/')}={value}" for key, value in entry.items())
    return keys, [preset for preset in presets if not preset.startswith(_PLUGIN_GROUPS)]


def _user_files(group: str, name: str | None, folders: Sequence[Path]) -> Iterator[Path]:
    """Yield the user's own files for a preset. Refuse one that Hydra would skip for a shipped one."""
    package = Path(str(files("conf")))
    for folder in (*folders, package):
        path = folder / group / f"{name}.yaml"
        if not path.is_file():
            continue
        if not is_shipped(group, name):
            yield path
        elif not path.samefile(package / group / path.name):
            raise UserError(f"{path} would be ignored: a shipped {group} has that name. Rename it.")
