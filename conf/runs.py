"""Finds the settings that identify a run, names its folder by them, and resumes a stored run with its own."""

import copy
import dataclasses
import glob
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import distill.objectives.mix  # noqa: F401  It imports every shipped objective.
from conf.schema import Config, Derived, key_names, overlaps
from distill import UserError, digest, log, redacted, require, without_prose
from distill.drafters import Recipe
from distill.objectives.base import Objective
from distill.run import RunFolder
from distill.run.upgrade import was_retuned

Changes = dict[str, tuple[Any, Any]]  # By key: the stored value, and the present one.

FREE_TEXT = ("data.template_args", "server.extra")  # Keys whose values may quote a prompt.
_GROUPS = ("experiment", "target", "data", "drafter", "objective")

# Keys that say where or how fast the work is done, not what is trained. They may change when a run resumes.
_FREE_SECTIONS = {"cache", "distributed", "draft", "dry_run", "export", "features", "format", "plan", "serve", "wandb"}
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


def _is_free(key: str) -> bool:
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


def run_settings(config: Config) -> dict[str, Any]:
    """Return the keys that decide the result of training and are not at their defaults."""
    defaults = flatten(Config(drafter=_defaults(config.drafter), objective=_defaults(config.objective)))
    deciding = {key: value for key, value in flatten(config).items() if not _is_free(key)}
    return {key: value for key, value in deciding.items() if key.endswith("_target_") or defaults.get(key) != value}


def _defaults(choice: Any) -> dict[str, Any]:
    fields = dataclasses.fields(choice)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def prompt_settings(config: Config) -> dict[str, Any]:
    """Return the settings in the hash of a run's stored prompts, which no key with an `absent` value may alter."""
    later = {key for key, field in _fields(config) if "absent" in field.metadata}
    settings = {key: value for key, value in run_settings(config).items() if key not in later}
    if config.eval.min_confidence:
        settings["eval.min_confidence"] = config.eval.min_confidence
    return settings


def decoding_settings(config: Config) -> dict[str, Any]:
    """Return the settings that choose how proposals are verified. They change timings, but not what is trained."""
    return {"tree_nodes": config.eval.tree_nodes, "block_verification": config.eval.block_verification}


def user_choices(config: Config) -> dict[str, Any]:
    """Return what a run stores of the user's own choices. Any other value came with the release, which may change."""
    return {
        "overrides": public_overrides(config.overrides),
        "given": sorted(config.given),
        "presets": list(config.presets),
    }


def public_overrides(overrides: Iterable[str]) -> list[str]:
    """Return overrides that may be published: with no secret, and with a hash for any text that can quote a prompt."""
    shown = []
    for override in redacted(list(overrides)):
        key, sign, value = override.partition("=")
        is_free_text = key.lstrip("+").startswith(FREE_TEXT)
        shown.append(key + sign + without_prose(value) if is_free_text else override)
    return shown


def unset_keys(config: Config) -> set[str]:
    """Return the keys that are left to be derived: neither the user nor a preset has set them."""
    values = flatten(config)
    return {
        key
        for key, field in _fields(config)
        if field.metadata.get("derived")
        and values[key] == _default(field)
        and (field.metadata.get("asks") or not config.is_given(key))
    }


def derived_record(config: Config) -> dict[str, Any]:
    """Return what a run stores of its derived values."""
    return {"derived": {key: each._asdict() for key, each in config.derived.items()}}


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


def stored_given_keys(settings: Mapping[str, Any]) -> set[str]:
    """Return the keys that a stored run's user set, as far as its settings.json tells."""
    return set(settings.get("given") or split_overrides(settings.get("overrides") or ())[0])


def run_folder(config: Config, job: str | None = None) -> Path:
    """Return `run.dir`, or a folder named by the settings. `job` names a command other than training."""
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    name = (config.run.name or "default").replace("/", "-")
    if job is None:
        return _training_folder(config, name)
    return Path(f"runs/{name}-{job}-{digest(_measurement_settings(config))[:10]}")


def _measurement_settings(config: Config) -> dict[str, Any]:
    """Return the settings that tell measurements apart: those of training, and those that change a figure."""
    settings = run_settings(config) | {"draft": config.draft, "limit": config.eval.limit}
    settings |= flatten(config.runtime) | decoding_settings(config)
    del settings["training_precision"]
    settings.pop("hub_kernels", None)
    if_set = {
        "eval.min_confidence": config.eval.min_confidence,
        "eval.with_lookup": config.eval.with_lookup,
        "eval.incumbent": config.eval.incumbent,
        "eval.sibling": config.eval.sibling,
        "plan.device": config.plan.device,
        "plan.devices": config.plan.devices,
        "target.general_path": config.target.general_path,
    }
    settings |= {key: value for key, value in if_set.items() if value}
    if config.serve.launch:
        settings |= flatten(config.serve, "serve") | {"export.dtype": config.export.dtype}
    return settings


def _training_folder(config: Config, name: str) -> Path:
    """Return a training run's folder. A stored run with these settings is preferred, as new defaults alter the hash."""
    settings = run_settings(config)
    usual = Path(f"runs/{name}-{digest(settings)[:10]}")
    matches = []
    for folder in usual.parent.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 10}"):
        with suppress(UserError):
            stored = RunFolder(folder).settings()
            if stored and not _compare(stored, config).conflicts:
                has_other_cut = stored["config"]["eval.min_confidence"] != config.eval.min_confidence
                matches.append((has_other_cut, folder != usual, folder))
    if matches:
        return min(matches)[-1]
    stored = RunFolder(usual).settings()
    if not stored:
        return usual
    # `usual` holds a run that began under another default, and the user asks explicitly for the present one.
    return usual.with_name(f"{name}-{digest([settings, _compare(stored, config).conflicts])[:10]}")


def restore_settings(config: Config, folder: Path) -> Config:
    """Return the config with the defaults that the run in `folder` began with. Refuse any other difference."""
    stored = RunFolder(folder).settings()
    if not stored:
        return config
    differences = _compare(stored, config)
    # Another budget names another folder, but in this one it sizes what is left.
    differences.conflicts.pop("run.minutes", None)
    require_unchanged(folder, differences.conflicts)

    kept = differences.kept
    derived = {key: Derived(**each) for key, each in (stored["derived"] or {}).items() if key in kept}
    others = (kept.keys() & stored["config"].keys()) - derived.keys()
    told = sorted(key for key in others if not overlaps(key, "sampling"))
    if told:
        values = ", ".join(f"{key}={kept[key]}" for key in told)
        log.info("The run keeps what it began with: %s. To change one, set it on the command line.", values)
    for section in ("drafter", "objective"):
        if any(overlaps(key, section) and key.endswith("_target_") for key in kept):
            config = set_values(config, {section: rebuild(stored["config"], section)})
            kept = _compare(stored, config).kept
    return dataclasses.replace(set_values(config, kept), keeps_sampling=True, has_begun=True, derived=derived)


def require_unchanged(folder: Path, changes: Changes) -> None:
    """Raise an error that names the changed settings, if there are any, since a run cannot continue under others."""
    named = ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in sorted(changes.items()))
    require(not changes, f"{folder} holds a run with other settings: {named}. Choose another run.dir.")


@dataclasses.dataclass
class _Differences:
    """Holds the keys in which a stored run differs from a config."""

    kept: dict[str, Any]  # The stored values of those that a release has changed, and not the user.
    conflicts: Changes


def _compare(stored: dict[str, Any], config: Config) -> _Differences:
    """Compare a run's settings.json with a config."""
    then = redacted(stored["config"])
    now = redacted(flatten(config))
    fields = dict(_fields(config))
    given_then = _given_then(stored, config)
    has_same_load = all(then.get(key) == now[key] for key in ("serve.launch", "serve.concurrency"))
    unset = unset_keys(config)
    found = _Differences({}, {})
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
            if key in unset and chose_default and not _is_free(key):  # Left unset, it may be derived otherwise.
                found.conflicts[key] = old, "unset"
            continue
        was_unset = given_then is not None and not any(overlaps(key, given) for given in given_then)
        is_retuned = was_unset or (config.has_preset("experiment") and was_retuned(stored, key, old, new=new))
        if _is_free(key):  # Of these, only the test's and the derived ones stay what they were.
            follows_load = key == "eval.limit" and config.serve.launch and not has_same_load
            if is_retuned and (key.startswith("eval.") or key in unset) and not (is_given or follows_load):
                found.kept[key] = old
            continue
        if key == "drafter.new_vocabulary":  # It follows from the user's other keys.
            is_releases_change = key not in then
        else:
            has_new_default = field is not None and new == _default(field) and key not in stored["settings"]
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


def _default(field: dataclasses.Field[Any]) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def _absent_value(field: dataclasses.Field[Any], stored_config: dict[str, Any]) -> Any:
    """Return the value under which a run from before a key existed behaves as it did."""
    absent = field.metadata.get("absent", _default(field))
    return absent(stored_config) if callable(absent) else absent


def _fields(value: Any, prefix: str = "") -> Iterator[tuple[str, dataclasses.Field[Any]]]:
    """Yield every dataclass field in a config, with its dotted key."""
    if dataclasses.is_dataclass(value):
        yield from ((prefix + field.name, field) for field in dataclasses.fields(value))
        value = vars(value)
    if isinstance(value, dict):
        for name, part in value.items():
            yield from _fields(part, f"{prefix}{name}.")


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
