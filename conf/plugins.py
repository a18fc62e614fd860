"""Sets the defaults of Hydra's launchers and sweepers, and checks what a sweep asks of them."""

import logging
import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from itertools import takewhile
from pathlib import Path
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.plugins import Plugins
from hydra.core.utils import env_override
from hydra.experimental.callback import Callback
from omegaconf import DictConfig, OmegaConf

from distill import log, require

_DEFAULTS: dict[str, dict[str, Any]] = {
    "hydra/config": {"callbacks.sweep._target_": "conf.plugins.SweepStart"},
    "hydra/sweeper/optuna": {"direction": "maximize", "max_failure_rate": 1.0},
    "hydra/launcher/submitit_local": {"name": "draftsmith"},
    "hydra/launcher/submitit_slurm": {"name": "draftsmith", "max_num_timeout": 30},
}
_GPU_KEYS = ("gpus_per_node", "gpus_per_task", "gres", "additional_parameters")
_SAFE_PATH = "draftsmith"  # Any value switches PYTHONSAFEPATH on. This one tells ours from the user's.
_on_start: ContextVar[Callable[[DictConfig], None] | None] = ContextVar("on_start", default=None)


class SweepStart(Callback):
    """Hands over a sweep's config before any job is launched. Hydra shows it to nothing but a callback."""

    def on_multirun_start(self, config: DictConfig, **kwargs: Any) -> None:
        if on_start := _on_start.get():
            on_start(config)


@contextmanager
def with_plugins(on_start: Callable[[DictConfig], None]) -> Iterator[None]:
    """Inside the block, give the plugins our defaults, and call `on_start` with the config of a sweep that begins."""
    _set_defaults()
    # A failed job has said why. The sweeper would add that it returned no number.
    logging.getLogger("hydra_plugins.hydra_optuna_sweeper").setLevel(logging.ERROR)
    # A launcher starts its jobs by `python -m`, for which the user's own train.py would hide our package.
    is_exposed = Path.cwd() != Path(__file__).parents[1] and not os.environ.get("PYTHONSAFEPATH")
    token = _on_start.set(on_start)
    try:
        with env_override({"PYTHONSAFEPATH": _SAFE_PATH} if is_exposed else {}):
            yield
    finally:
        _on_start.reset(token)


def restore_import_path() -> None:
    """Let the programs that a job starts find their modules as usual, which `with_plugins` has changed."""
    if os.environ.get("PYTHONSAFEPATH") == _SAFE_PATH:
        os.environ["PYTHONSAFEPATH"] = ""


def _set_defaults() -> None:
    """Change the plugins' own presets, so that a user's files, which may extend them, and overrides still win."""
    Plugins.instance()  # Each plugin stores its presets when Hydra finds it.
    store = ConfigStore.instance()
    for path, values in _DEFAULTS.items():
        group, _, name = path.rpartition("/")
        if f"{name}.yaml" in store.list(group):
            preset = store.load(f"{path}.yaml")
            for key, value in values.items():
                OmegaConf.update(preset.node, key, value, force_add=True)
            store.store(name=name, node=preset.node, group=group, package=preset.package, provider=preset.provider)


def uses_submitit(hydra_settings: Any) -> bool:
    return "submitit" in hydra_settings.launcher._target_


def is_search(hydra_settings: Any) -> bool:
    """Return whether the sweeper chooses its jobs by their scores."""
    return any(name in hydra_settings.sweeper._target_ for name in ("optuna", "nevergrad", "ax_sweeper"))


def warning_seconds(hydra_settings: Any) -> float:
    """Return how long before its time limit submitit warns a job. The local launcher has no key for that."""
    return hydra_settings.launcher.get("signal_delay_s", 30)


def prepare_submitit(composed: DictConfig) -> None:
    """Refuse a sweep that submitit cannot start, and make the folder for its files."""
    launcher = composed.hydra.launcher
    is_slurm = launcher._target_.endswith("SlurmLauncher")
    fix = "Submit from a login node, or use hydra/launcher=submitit_local."
    require(shutil.which("srun") or not is_slurm, f"SLURM's srun is not on the PATH. {fix}")
    require(is_slurm or launcher.nodes == 1, "submitit_local has one node. Use hydra/launcher=submitit_slurm.")
    fix = "Leave torchrun out, and set hydra.launcher.tasks_per_node."
    require(int(os.environ.get("WORLD_SIZE", 1)) == 1, f"Every rank would submit the whole sweep. {fix}")
    if composed.runtime.device != "cpu" and not any(launcher.get(key) for key in _GPU_KEYS):
        log.warning("Warning: the jobs ask for no GPU. Set hydra.launcher.gpus_per_node, or runtime.device=cpu.")
    folder = Path(*takewhile(lambda part: "%" not in part, Path(launcher.submitit_folder).expanduser().parts))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # The pickles hold the command line, with any secret.
    log.info("Submitting the jobs, and waiting for them. Their logs are in %s.", folder)


def explain_submitit_error(error: Exception) -> str | None:
    """Return a short message for a job that submitit could not start or has lost, and None for any other error."""
    if not type(error).__module__.startswith("submitit."):
        return None
    if type(error).__name__ == "UncompletedJobError":
        lines = str(error).splitlines()  # They go on with the job's whole log.
        return f"{' '.join(lines[:2])}. It was cancelled or killed; its log says more. The same command resumes."
    if cause := re.search(r"with trace:\n.*\n([^\n]+)\n+-{10,}\nYou can", str(error), re.DOTALL):
        return f"A job failed before it began, and its log says where: {cause[1]}"
    return f"SLURM refused the jobs. Check the keys under hydra.launcher.\n{error}"


def comes_of_failed_trials(error: Exception) -> bool:
    """Return whether Optuna has raised this after its last trial: when all have failed, or the last one of a grid."""
    return str(error).startswith(("No trials are completed", "`Study.stop` is supposed"))
