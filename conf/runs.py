"""Finds the settings that identify a run, names its folder by them, and compares them with a stored run's."""

import dataclasses
import glob
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from conf.restore import rebuilt, with_values
from conf.schema import Config, overlaps
from distill import UserError, digest, log, redacted, require, without_prose
from distill.run import read_settings

Changes = dict[str, tuple[Any, Any]]  # By key: the stored value, and the present one.

FREE_TEXT = ("data.template_args", "server.extra")
_GROUPS = ("experiment", "target", "data", "drafter", "objective")

# Keys that say where or how fast the work is done, not what is trained. They may change when a run resumes.
_FREE = (
    *("run.dir.", "run.name.", "run.test.", "eval.incumbent.", "eval.sibling.", "eval.native."),
    *("target.general_path.", "data.fetch_images.", "replies.staged.", "train.compile."),
    *("wandb.", "cache.", "features.", "draft.", "dry_run.", "eval.limit.", "replies.batch_size."),
    *("plan.", "eval.min_speedup.", "eval.lookup.", "eval.tree_nodes.", "eval.block_verification."),
    *("eval.min_confidence.", "eval.with_lookup.", "data.max_bad_share.", "serve.", "export.", "format."),
    *("server.url.", "server.key_variable.", "server.concurrency.", "server.timeout.", "server.retries."),
    *("runtime.device.", "runtime.kernels.", "runtime.cuda_graphs.", "runtime.attention."),
    *("distributed.", "target.shards.", "train.checkpoint_activations.", "train.keep_states."),
    *("train.micro_batch_tokens.", "train.micro_batch_anchors."),
    *("train.chunk.", "train.log_every.", "train.save_minutes."),
)

# The first release did not store what its user had set. So its runs need a list of what the shipped experiments have
# changed since, as key, old value and new value.
_RETUNED: list[tuple[str, Any, Any]] = [
    *(("data.limit", 512, 700), ("train.lr", None, 0.006), ("select.evaluations", 3, 1), ("select.finalists", 2, 1)),
    *(("eval.depths", [3, 5], [7]), ("drafter.depth", 3, 2), ("drafter.deep_share", 0.0, 0.4)),
    *(("data.limit", 3072, 6720), ("train.epochs", 3.5, 4.0), ("drafter.late_taps", False, True)),
    *(("select.evaluations", 3, 2), ("eval.limit", 100, 48), ("eval.lookup", False, True)),
    *(("train.momentum", 0.9, 0.8), ("train.state_weight", 0.0, 2.5)),
    *(("train.epochs", 3.0, 3.5), ("train.weight_decay", 0.1, 0.2), ("drafter.vocab_size", 4096, 6144)),
]


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """Flatten a config to dotted keys. A recipe or objective is named by its `stable_name`, or else its import path."""
    if dataclasses.is_dataclass(value):
        kind = type(value)
        name = vars(kind).get("stable_name", f"{kind.__module__}.{kind.__name__}")
        named = {"_target_": name} if key.startswith(("drafter", "objective")) else {}
        no_keys = {field.name for field in dataclasses.fields(value) if field.metadata.get("omegaconf_ignore")}
        value = {k: v for k, v in vars(value).items() if k not in no_keys} | named
    if not isinstance(value, dict):
        return {key: value}
    return {k: v for name, part in value.items() for k, v in flatten(part, f"{key}.{name}".lstrip(".")).items()}


def settings_of(config: Config) -> dict[str, Any]:
    """Return the keys that decide the result of training and are not at their defaults."""
    defaults = flatten(Config(drafter=_defaults(config.drafter), objective=_defaults(config.objective)))
    deciding = ((key, value) for key, value in flatten(config).items() if not f"{key}.".startswith(_FREE))
    return {key: value for key, value in deciding if key.endswith("_target_") or defaults.get(key) != value}


def first_settings_of(config: Config) -> dict[str, Any]:
    """Return what `settings_of` gave in the first release, so that a stored hash of it stays valid."""
    added = {key for key, _, field in _fields(config) if "absent" in field.metadata}
    freed = {"eval.min_confidence": config.eval.min_confidence} if config.eval.min_confidence else {}
    return {key: value for key, value in settings_of(config).items() if key not in added} | freed


def public(overrides: Iterable[str]) -> list[str]:
    """Return overrides that may be published: with no secret, and with a hash for any text that can quote a prompt."""
    parts = (each.partition("=") for each in redacted(list(overrides)))
    return [
        key + sign + (without_prose(value) if key.lstrip("+").startswith(FREE_TEXT) else value)
        for key, sign, value in parts
    ]


def chosen_by(overrides: Iterable[str]) -> tuple[set[str], list[str]]:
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


def choices_of(config: Config) -> dict[str, Any]:
    """Return what a run stores of the user's own choices. Any other value came with the release, which may change."""
    return {"overrides": public(config.overrides), "given": sorted(config.given), "presets": list(config.presets)}


def decoding_of(config: Config) -> dict[str, Any]:
    """Return the settings that choose how proposals are verified. They change timings, but not what is trained."""
    return {"tree_nodes": config.eval.tree_nodes, "block_verification": config.eval.block_verification}


def _defaults(choice: Any) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(choice) if f.default is not dataclasses.MISSING}


def run_folder(config: Config, job: str | None = None) -> Path:
    """Return `run.dir`, or a folder named by the settings. `job` names a command other than training."""
    name = (config.run.name or "default").replace("/", "-")
    identity = settings_of(config)
    if config.run.dir:
        return Path(config.run.dir).expanduser()
    if job is None:
        return _training_folder(config, name, identity)
    identity |= {"draft": config.draft, "limit": config.eval.limit} | flatten(config.runtime) | decoding_of(config)
    optional = "min_confidence", "with_lookup", "incumbent", "sibling"
    identity |= {f"eval.{key}": value for key in optional if (value := vars(config.eval)[key])}
    identity |= flatten(config.serve, "serve") | {"export.dtype": config.export.dtype} if config.serve.launch else {}
    identity |= {"target.general_path": True} if config.target.general_path else {}
    del identity["training_precision"]
    return Path(f"runs/{name}-{job}-{digest(identity)[:10]}")


def _training_folder(config: Config, name: str, identity: dict[str, Any]) -> Path:
    """Return a training run's folder. A stored run with these settings is preferred, as new defaults alter the hash."""
    usual = Path(f"runs/{name}-{digest(identity)[:10]}")
    matches = []
    for folder in usual.parent.glob(f"{glob.escape(name)}-{'[0-9a-f]' * 10}"):
        with suppress(UserError):
            if (record := read_settings(folder)) and not _changes(record, config)[1]:
                has_other_cut = record["config"]["eval.min_confidence"] != config.eval.min_confidence
                matches.append((has_other_cut, folder != usual, folder))
    if matches or not read_settings(usual):
        return min(matches)[2] if matches else usual
    # `usual` holds a run that began under another default, and the user asks explicitly for the present one.
    return usual.with_name(f"{name}-{digest([identity, _changes(read_settings(usual), config)[1]])[:10]}")


def as_begun(config: Config, folder: Path) -> Config:
    """Return the config with the defaults that the run in `folder` began with. Refuse any other difference."""
    if not (record := read_settings(folder)):
        return config
    defaults, conflicts = _changes(record, config)
    conflicts.pop("run.minutes", None)  # Another budget names another folder, but in this one it sizes what is left.
    require_unchanged(folder, conflicts)
    if retuned := sorted(key for key in defaults.keys() & record["config"].keys() if not overlaps(key, "sampling")):
        kept = ", ".join(f"{key}={defaults[key][0]}" for key in retuned)
        log.info("The run keeps what it began with: %s. To change one, set it on the command line.", kept)
    for section in ("drafter", "objective"):
        if any(overlaps(key, section) and key.endswith("_target_") for key in defaults):
            config = with_values(config, {section: rebuilt(record["config"], section)})
            defaults = _changes(record, config)[0]
    return with_values(config, {key: old for key, (old, _) in defaults.items()} | {"keeps_sampling": True})


def require_unchanged(folder: Path, changes: Changes) -> None:
    """Raise an error that names the changed settings, if there are any, since a run cannot continue under others."""
    named = ", ".join(f"{key} ({old} -> {new})" for key, (old, new) in sorted(changes.items()))
    require(not changes, f"{folder} holds a run with other settings: {named}. Choose another run.dir.")


def _changes(record: dict[str, Any], config: Config) -> tuple[Changes, Changes]:
    """Compare a stored run with a config. Return the keys whose default has changed, and those that conflict."""
    then = redacted(record["config"])
    now = redacted(flatten(config))
    fields = {key: field for key, _, field in _fields(config)}
    given_then = _given_then(record, config)
    has_same_load = all(then.get(key) == now[key] for key in ("serve.launch", "serve.concurrency"))
    is_first = "runtime.training_precision" not in then
    defaults = Changes()
    conflicts = Changes()
    for key in now.keys() | (then.keys() & record["settings"].keys()):
        field = fields.get(key)
        new = now.get(key)
        default = field and (field.default_factory() if callable(field.default_factory) else field.default)
        # A run from before a key existed behaves as the key's `absent` value says, or else as its default.
        absent = field and field.metadata.get("absent", default)
        old = then.get(key, absent(then) if callable(absent) else absent)
        if overlaps(key, "sampling") and key in record.get("given", ()) and not config.is_given(key):
            conflicts[key] = old, "unset"  # It now follows the traffic, which is not known yet.
            continue
        if old == new:
            continue
        was_unset = given_then is not None and not any(overlaps(key, given) for given in given_then)
        is_retuned = was_unset or (is_first and (key, old, new) in _RETUNED)
        if f"{key}.".startswith(_FREE):  # Of these, only the test's stay what they were.
            follows_load = key == "eval.limit" and config.serve.launch and not has_same_load
            if is_retuned and key.startswith("eval.") and not (config.is_given(key) or follows_load):
                defaults[key] = old, new
        elif key == "drafter.new_vocabulary" and not config.is_given(key):  # It follows from the user's other keys.
            (conflicts if key in then else defaults)[key] = old, new
        elif not config.is_given(key) and (is_retuned or (field and new == default and key not in record["settings"])):
            defaults[key] = old, new
        else:
            conflicts[key] = old, new
    return defaults, conflicts


def _given_then(record: dict[str, Any], config: Config) -> set[str] | None:
    """Return the keys that the run's user set. Return None if they are unknown, or the user now picks other presets."""
    if "given" in record:
        return set(record["given"]) if record["presets"] == list(config.presets) else None
    # Such a run has stored its command line at most, and not what the user's own files set.
    if "overrides" not in record or (config.given, list(config.presets)) != chosen_by(config.overrides):
        return None
    keys, presets = chosen_by(record["overrides"])
    return keys if presets == list(config.presets) else None


def _fields(value: Any, prefix: str = "") -> Iterator[tuple[str, Any, dataclasses.Field[Any]]]:
    """Yield every dataclass field in a config, with its dotted key and the object that holds it."""
    if dataclasses.is_dataclass(value):
        yield from ((prefix + field.name, value, field) for field in dataclasses.fields(value))
        value = vars(value)
    for name, part in value.items() if isinstance(value, dict) else ():
        yield from _fields(part, f"{prefix}{name}.")
