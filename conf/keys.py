"""Reads and sets a config by its dotted keys, and says which are unset, and which may change when a run resumes."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

import distill.objectives.mix  # noqa: F401  It imports every shipped objective.
from conf.schema import Config, key_names
from distill.drafters import Recipe
from distill.objectives.base import Objective

# Keys that say where or how fast the work is done, not what is trained. They may change when a run resumes.
_FREE_SECTIONS = {
    *("cache", "distributed", "draft", "dry_run", "export", "features", "format", "live", "plan", "refresh"),
    *("serve", "wandb"),
}
_FREE_KEYS = {
    "data": {"fetch_images", "max_bad_share"},
    "eval": {
        "block_verification",
        "incumbent",
        "limit",
        "lookup",
        "min_confidence",
        "min_speedup",
        "native",
        "outlook",
        "prefix_cache",
        "sibling",
        "tree_nodes",
        "with_lookup",
    },
    "replies": {"batch_size", "staged"},
    "run": {"dir", "name", "test"},
    "runtime": {"attention", "cuda_graphs", "device", "hub_kernels", "kernels"},
    "server": {"concurrency", "key_variable", "retries", "timeout", "url"},
    "target": {"general_path", "shards"},
    "train": {
        "checkpoint_activations",
        "chunk",
        "compile",
        "keep_states",
        "log_every",
        "micro_batch_anchors",
        "micro_batch_tokens",
        "save_minutes",
    },
}


def is_free(key: str) -> bool:
    section, _, name = key.partition(".")
    return section in _FREE_SECTIONS or name in _FREE_KEYS.get(section, ())


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten a config to dotted keys. A recipe or objective is named by its `stable_name`, or else its import path."""
    if dataclasses.is_dataclass(value):
        kind = type(value)
        no_keys = {field.name for field in dataclasses.fields(value)} - set(key_names(value))
        value = {name: part for name, part in vars(value).items() if name not in no_keys}
        if key.startswith(("drafter", "objective")):
            value["_target_"] = vars(kind).get("stable_name", f"{kind.__module__}.{kind.__name__}")
    if not isinstance(value, dict):
        return {key: value}
    flat = {}
    for name, part in value.items():
        flat.update(flatten(part, f"{key}.{name}".lstrip(".")))
    return flat


def rebuild(stored: Mapping[str, Any], section: str) -> Any:
    """Undo `flatten` for what a stored config holds under `section`: a recipe, an objective, a mapping or a value."""
    prefix = f"{section}."
    names = dict.fromkeys(key.removeprefix(prefix).partition(".")[0] for key in stored if key.startswith(prefix))
    if not names:
        return stored[section]
    parts = {name: rebuild(stored, prefix + name) for name in names}
    if "_target_" not in parts:
        return parts
    path = parts.pop("_target_")
    moved = (kind for kind in recipes_and_objectives() if vars(kind).get("stable_name") == path)
    return (next(moved, None) or resolve_name(path))(**parts)


def recipes_and_objectives() -> list[type]:
    """Return the shipped classes of recipes and objectives, and any that the user has imported."""
    found: list[type] = [Recipe, Objective]
    for kind in found:
        found.extend(kind.__subclasses__())
    return [kind for kind in found if dataclasses.is_dataclass(kind)]


def set_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of the config with these dotted keys set. None removes a key from a mapping."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *path, name = key.split(".")
        owner: Any = config
        for part in path:
            owner = (owner if isinstance(owner, dict) else vars(owner)).setdefault(part, {})
        if not isinstance(owner, dict):
            vars(owner)[name] = value  # A user's recipe or objective may be frozen.
        elif value is None:
            owner.pop(name, None)
        else:
            owner[name] = value
    return config


def unset_keys(config: Config) -> set[str]:
    """Return the keys that are left to be derived: neither the user nor a preset has set them."""
    values = flatten(config)
    return {
        key
        for key, field in config_fields(config)
        if field.metadata.get("derived")
        and values[key] == default_of(field)
        and (field.metadata.get("asks") or not config.is_given(key))
    }


def config_fields(value: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Yield every dataclass field in a config, with its dotted key."""
    if dataclasses.is_dataclass(value):
        yield from ((prefix + field.name, field) for field in dataclasses.fields(value))
        value = vars(value)
    if isinstance(value, dict):
        for name, part in value.items():
            yield from config_fields(part, f"{prefix}{name}.")


def default_of(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default
