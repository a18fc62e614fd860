"""Compares a stored run's settings with a config, and tells a release's changes from the user's."""

import dataclasses
from typing import Any

from conf.keys import config_fields, default_of, flatten, is_free, unset_keys
from conf.overrides import split_overrides, stored_given_keys
from conf.schema import Config, overlaps
from distill import redacted
from distill.run.upgrade import was_retuned

Changes = dict[str, tuple[Any, Any]]  # By key: the stored value, and the present one.


@dataclasses.dataclass
class Differences:
    """Holds the keys in which a stored run differs from a config."""

    kept: dict[str, Any]  # The stored values of those that a release has changed, and not the user.
    conflicts: Changes


def compare_settings(stored: dict[str, Any], config: Config) -> Differences:
    """Compare a run's settings.json with a config."""
    then = redacted(stored["config"])
    now = redacted(flatten(config))
    fields = dict(config_fields(config))
    given_then = _given_then(stored, config)
    has_same_load = all(then.get(key) == now[key] for key in ("serve.launch", "serve.concurrency"))
    unset = unset_keys(config)
    found = Differences({}, {})
    for key in (now.keys() | (then.keys() & stored["settings"].keys())) - _replaced_placement(stored, config):
        field = fields.get(key)
        old = then.get(key, field and _absent_value(field, then))
        new = now.get(key)
        is_given = config.is_given(key) and key not in unset
        if overlaps(key, "sampling") and key in stored["given"] and not is_given:
            found.conflicts[key] = old, "unset"  # It would follow the traffic, which is not known yet.
            continue
        if key in unset and key in (stored["derived"] or ()):
            found.kept[key] = old
            continue
        if old == new:
            chose_default = stored["derived"] is not None and key in stored["given"] and not config.is_given(key)
            if key in unset and chose_default and not is_free(key):  # Left unset, it may be derived otherwise.
                found.conflicts[key] = old, "unset"
            continue
        was_unset = given_then is not None and not any(overlaps(key, given) for given in given_then)
        is_retuned = was_unset or (config.has_preset("experiment") and was_retuned(stored, key, old, new=new))
        if is_free(key):  # Of these, only the test's and the derived ones stay what they were.
            follows_load = key == "eval.limit" and config.serve.launch and not has_same_load
            if is_retuned and (key.startswith("eval.") or key in unset) and not (is_given or follows_load):
                found.kept[key] = old
            continue
        if key == "drafter.new_vocabulary":  # It follows from the user's other keys.
            is_releases_change = key not in then
        else:
            has_new_default = field is not None and new == default_of(field) and key not in stored["settings"]
            is_releases_change = is_retuned or has_new_default
        if is_releases_change and not is_given:
            found.kept[key] = old
        else:
            found.conflicts[key] = old, new
    return found


def _replaced_placement(stored: dict[str, Any], config: Config) -> set[str]:
    """Return the keys that came with a derived `features.mode=engine`, if the user now places the target otherwise."""
    is_placed = config.features.mode not in ("auto", "engine") or config.target.shards > 1 or config.server.url
    if is_placed and "features.mode" in (stored["derived"] or ()):
        return {"features.mode", "features.devices", "replies.source", "server.concurrency"}
    return set()


def _given_then(stored: dict[str, Any], config: Config) -> set[str] | None:
    """Return the keys that the run's user set. Return None if they are unknown, or the user picks other presets."""
    presets = stored["presets"]
    uses_own_files = (config.given, list(config.presets)) != split_overrides(config.overrides)
    if presets is None and stored["overrides"] is not None and not uses_own_files:
        # The run stored its command line, and nothing of a user's files.
        _, presets = split_overrides(stored["overrides"])
    return stored_given_keys(stored) if presets == list(config.presets) else None


def _absent_value(field: dataclasses.Field[Any], stored_config: dict[str, Any]) -> Any:
    """Return the value under which a run from before a key existed behaves as it did."""
    absent = field.metadata.get("absent", default_of(field))
    return absent(stored_config) if callable(absent) else absent
