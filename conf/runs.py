"""A run's folder: its name, its lock, and the settings that it belongs to."""

import dataclasses
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from conf import ranks
from conf.schema import Config
from distill.errors import UserError, require
from distill.files import digest, read_json, remove_leftovers, write_json

SETTINGS_FILE = "settings.json"
_FORMAT_VERSION = 1
_WRITTEN = (
    *("best", "checkpoints", "states", "data.json", "metrics.jsonl", "report.json", "report.html"),
    *("samples.jsonl", "selection.json", "prompts.json", "corpus.safetensors", SETTINGS_FILE),
)

# Keys that say where or how fast the work is done, not what is trained. They may change when a run resumes.
_FREE = (
    *("run.", "wandb.", "cache.", "features.", "draft.", "dry_run.", "eval.limit.", "replies.batch_size."),
    *("plan.", "eval.min_speedup.", "eval.lookup.", "eval.tree_nodes.", "eval.block_verification."),
    "data.max_bad_share.",
    *("server.url.", "server.key_variable.", "server.concurrency.", "server.timeout.", "server.retries."),
    *("runtime.device.", "runtime.kernels.", "runtime.cuda_graphs.", "runtime.attention."),
    *("serve.", "export.", "format."),
    *("distributed.", "target.shards.", "train.checkpoint_activations.", "train.keep_states."),
    *("train.micro_batch_tokens.", "train.micro_batch_anchors."),
    *("train.chunk.", "train.log_every.", "train.save_minutes."),
)


def flatten(value: Any, key: str = "") -> dict[str, Any]:
    """A config by its dotted keys. The drafter and the objective are named by their classes."""
    if dataclasses.is_dataclass(value):
        is_choice = key.startswith(("drafter", "objective"))
        value = vars(value) | ({"_target_": f"{type(value).__module__}.{type(value).__name__}"} if is_choice else {})
    if not isinstance(value, dict):
        return {key: value}
    return {k: v for name, part in value.items() for k, v in flatten(part, f"{key}.{name}".lstrip(".")).items()}


def settings_of(config: Config) -> dict[str, Any]:
    """What decides the result of training.

    Keys at their defaults are left out, so that a release that adds a key still finds the runs made before it.
    """
    defaults = flatten(Config(drafter=_defaults(config.drafter), objective=_defaults(config.objective)))
    return {
        key: value
        for key, value in flatten(config).items()
        if not f"{key}.".startswith(_FREE) and (key.endswith("_target_") or defaults.get(key) != value)
    }


def decoding_of(config: Config) -> dict[str, Any]:
    """What decides the result of timing, though not of training."""
    return {"tree_nodes": config.eval.tree_nodes, "block_verification": config.eval.block_verification}


def _defaults(choice: Any) -> dict[str, Any]:
    return {f.name: f.default for f in dataclasses.fields(choice) if f.default is not dataclasses.MISSING}


def run_folder(config: Config, job: str | None = None) -> Path:
    """`job` names a command that measures, and so gets a folder apart from training's."""
    name, identity = (config.run.name or "default").replace("/", "-"), settings_of(config)
    if job:
        name, identity = f"{name}-{job}", identity | {"draft": config.draft, "limit": config.eval.limit}
        identity |= flatten(config.runtime) | decoding_of(config)
    return Path(config.run.dir or f"runs/{name}-{digest(identity)[:10]}").expanduser()


@contextmanager
def open_run(config: Config, job: str | None = None) -> Iterator[Path]:
    """The run's folder, which rank 0 locks against a second job."""
    folder = run_folder(config, job)
    with ExitStack() as held:
        ranks.on_main(lambda: _claim(folder, held))
        require(folder.is_dir(), f"Rank {ranks.rank()} does not see {folder}. Put run.dir where all nodes share it.")
        yield folder


@contextmanager
def open_measurement(config: Config, job: str, summary: dict[str, Any]) -> Iterator[Path]:
    """The folder of a command that writes a report of its own, with `summary` as its data.json."""
    with open_run(config, job) as folder:
        require(
            not (folder / SETTINGS_FILE).exists(),
            f"{folder} belongs to a training run, whose report would be lost. Choose another run.dir.",
        )
        ranks.on_main(lambda: write_json(folder / "data.json", summary))
        yield folder


def _claim(folder: Path, held: ExitStack) -> None:
    require(folder.is_dir() or not folder.exists(), f"run.dir is {folder}, which is a file. Name a folder.")
    _require_ours(folder)
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held.enter_context(FileLock(folder / ".lock").acquire(blocking=False))
    except Timeout:
        raise UserError(f"Another job is running in {folder}. Wait for it, or choose another run.dir.") from None
    for part in (".", "checkpoints", "states"):
        remove_leftovers(folder / part)


def _require_ours(folder: Path) -> None:
    """Every command writes data.json first, so a folder without ours holds someone else's files."""
    with suppress(UserError):
        if {"format_version", "rejected"} <= read_json(folder / "data.json").keys():
            return
    taken = ", ".join(name for name in _WRITTEN if (folder / name).exists())
    require(not taken, f"{folder} is not a run folder, and its {taken} would be overwritten. Choose another run.dir.")


def require_same_settings(folder: Path, settings: dict[str, Any]) -> None:
    """Refuse to continue a run under other settings. Only keys that one side lacks count as defaults."""
    if not (folder / SETTINGS_FILE).exists():
        return
    stored = read_json(folder / SETTINGS_FILE, _FORMAT_VERSION)["settings"]
    changes = [
        f"{key} ({stored.get(key, 'default')} -> {settings.get(key, 'default')})"
        for key in sorted(stored.keys() | settings.keys())
        if stored.get(key, "default") != settings.get(key, "default")
    ]
    require(not changes, f"{folder} holds a run with other settings: {', '.join(changes)}. Choose another run.dir.")


def require_same_weights(folder: Path, fingerprint: str) -> None:
    if (folder / SETTINGS_FILE).exists():
        same = read_json(folder / SETTINGS_FILE)["weights"] == fingerprint
        require(
            same, f"{folder} holds a run on other weights of the target or the starting draft. Choose another run.dir."
        )


def record_settings(folder: Path, settings: dict[str, Any], fingerprint: str, config: Config) -> None:
    record = {"settings": settings, "weights": fingerprint, "config": flatten(config)}
    write_json(folder / SETTINGS_FILE, {"format_version": _FORMAT_VERSION} | record)
