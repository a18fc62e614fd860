"""Finds the settings that identify a run, names its folder by them, and resumes a stored run with its own."""

import dataclasses
import glob
from contextlib import suppress
from pathlib import Path
from typing import Any

from conf.differences import Changes, compare_settings
from conf.keys import config_fields, flatten, is_free, rebuild, set_values
from conf.schema import Config, Derived, overlaps
from distill import UserError, digest, log, require
from distill.run import RunFolder


def run_settings(config: Config) -> dict[str, Any]:
    """Return the keys that decide the result of training and are not at their defaults."""
    defaults = flatten(Config(drafter=_defaults(config.drafter), objective=_defaults(config.objective)))
    deciding = {key: value for key, value in flatten(config).items() if not is_free(key)}
    return {key: value for key, value in deciding.items() if key.endswith("_target_") or defaults.get(key) != value}


def _defaults(choice: Any) -> dict[str, Any]:
    fields = dataclasses.fields(choice)
    return {field.name: field.default for field in fields if field.default is not dataclasses.MISSING}


def prompt_settings(config: Config) -> dict[str, Any]:
    """Return the settings in the hash of a run's stored prompts, which no key with an `absent` value may alter."""
    later = {key for key, field in config_fields(config) if "absent" in field.metadata}
    settings = {key: value for key, value in run_settings(config).items() if key not in later}
    if config.eval.min_confidence:
        settings["eval.min_confidence"] = config.eval.min_confidence
    return settings


def decoding_settings(config: Config) -> dict[str, Any]:
    """Return the settings that choose how prompts are decoded. They change timings, but not what is trained."""
    settings = {"tree_nodes": config.eval.tree_nodes, "block_verification": config.eval.block_verification}
    return settings if config.eval.prefix_cache else settings | {"prefix_cache": False}  # Stored hashes lack the key.


def derived_record(config: Config) -> dict[str, Any]:
    """Return what a run stores of its derived values."""
    return {"derived": {key: each._asdict() for key, each in config.derived.items()}}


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
            if stored and not compare_settings(stored, config).conflicts:
                has_other_cut = stored["config"]["eval.min_confidence"] != config.eval.min_confidence
                matches.append((has_other_cut, folder != usual, folder))
    if matches:
        return min(matches)[-1]
    stored = RunFolder(usual).settings()
    if not stored:
        return usual
    # `usual` holds a run that began under another default, and the user asks explicitly for the present one.
    return usual.with_name(f"{name}-{digest([settings, compare_settings(stored, config).conflicts])[:10]}")


def restore_settings(config: Config, folder: Path) -> Config:
    """Return the config with the defaults that the run in `folder` began with. Refuse any other difference."""
    stored = RunFolder(folder).settings()
    if not stored:
        return config
    differences = compare_settings(stored, config)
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
            kept = compare_settings(stored, config).kept
    return dataclasses.replace(set_values(config, kept), keeps_sampling=True, has_begun=True, derived=derived)


def require_unchanged(folder: Path, changes: Changes) -> None:
    """Raise an error that names the changed settings, if there are any, since a run cannot continue under others."""
    named = ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in sorted(changes.items()))
    require(not changes, f"{folder} holds a run with other settings: {named}. Choose another run.dir.")
