"""Reads a command line's overrides, and words them for a run's files and for the commands that a job prints."""

from collections.abc import Iterable, Mapping
from typing import Any

from conf.schema import Config
from distill import redacted, without_prose

FREE_TEXT = ("data.template_args", "server.extra", "refresh.restart")  # They may quote a prompt or a password.
_GROUPS = ("experiment", "target", "data", "drafter", "objective")


def split_overrides(overrides: Iterable[str]) -> tuple[set[str], list[str]]:
    """Return the keys that overrides set, and the presets that they choose, such as `objective=kl`."""
    keys = set[str]()
    presets = list[str]()
    for override in overrides:
        key, _, value = override.lstrip("+~").partition("=")
        if key in _GROUPS and not value.startswith("{"):
            presets.append(f"{key}={value}")
        else:
            keys.add(key)
    return keys, sorted(presets)


def public_overrides(overrides: Iterable[str]) -> list[str]:
    """Return overrides that may be published: with no secret, and with a hash for any text that can quote a prompt."""
    shown = []
    for override in redacted(list(overrides)):
        key, sign, value = override.partition("=")
        is_free_text = key.lstrip("+").startswith(FREE_TEXT)
        shown.append(key + sign + without_prose(value) if is_free_text else override)
    return shown


def user_choices(config: Config) -> dict[str, Any]:
    """Return what a run stores of the user's own choices. Any other value came with the release, which may change."""
    return {
        "overrides": public_overrides(config.overrides),
        "given": sorted(config.given),
        "presets": list(config.presets),
    }


def stored_given_keys(settings: Mapping[str, Any]) -> set[str]:
    """Return the keys that a stored run's user set, as far as its settings.json tells."""
    return set(settings.get("given") or split_overrides(settings.get("overrides") or ())[0])
