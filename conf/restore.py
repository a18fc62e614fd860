"""Puts stored values back into a config, by their dotted keys."""

import copy
import dataclasses
from collections.abc import Iterator, Mapping
from pkgutil import resolve_name
from typing import Any

from conf.schema import Config
from distill.drafters import Recipe, shipped_families
from distill.objectives.base import Objective


def with_values(config: Config, values: Mapping[str, Any]) -> Config:
    """Return a copy of the config with these values. None removes a key from a mapping such as `data.template_args`."""
    config = copy.deepcopy(config)
    for key, value in values.items():
        *path, name = key.split(".")
        owner = vars(config)
        for part in path:
            inner = owner.setdefault(part, {})
            owner = inner if isinstance(inner, dict) else vars(inner)
        if value is None and isinstance(inner if path else config, dict):
            owner.pop(name, None)
        else:
            owner[name] = value
    return config


def rebuilt(stored: Mapping[str, Any], section: str) -> Any:
    """Build the recipe or objective that a stored config holds under `section`."""
    prefix = f"{section}."
    names = dict.fromkeys(key.removeprefix(prefix).partition(".")[0] for key in stored if key.startswith(prefix))
    if not names:
        return stored[section]
    parts = {name: rebuilt(stored, prefix + name) for name in names}
    return _class_named(parts.pop("_target_"))(**parts) if "_target_" in parts else parts


def _class_named(name: str) -> Any:
    shipped_families()  # Importing them makes them subclasses.
    stable = (kind for base in (Recipe, Objective) for kind in _below(base) if vars(kind).get("stable_name") == name)
    return next(filter(dataclasses.is_dataclass, stable), None) or resolve_name(name)


def _below(kind: Any) -> Iterator[type]:
    for subclass in kind.__subclasses__():
        yield subclass
        yield from _below(subclass)
