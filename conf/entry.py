"""Starts every command: reads the command line, and runs one job or a sweep."""

import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import hydra
from hydra.core.hydra_config import HydraConfig
from hydra.core.utils import env_override
from hydra.types import RunMode
from omegaconf import DictConfig

from conf.compose import build_config, compose_config, is_shipped, quote_override
from conf.help import COMMANDS, asks_for_help, command_help
from conf.mistakes import short_errors
from conf.overrides import split_overrides
from conf.plugins import comes_of_failed_trials, explain_submitit_error, restore_import_path, with_plugins
from conf.process import set_up_output, set_up_ranks
from conf.schema import Config
from conf.sweeps import Outcome, Reporting, Sweep
from distill import UserError, require
from distill.run import exit_on_signals, ranks

Job = Callable[[Config], Outcome | int | None]  # A number is its exit code.

_PLUGIN = re.compile("hydra/(launcher|sweeper)=(?!basic)")


def run_command(job: Job, reporting: Reporting | None = None) -> None:
    """Run a job on the command line's config, and exit with its code, or with the highest code of a sweep's jobs."""
    arguments = sys.argv[1:]
    if asks_for_help(arguments) and (command := _running_command()):
        print(command_help(command))
        return
    set_up_output()
    exit_on_signals()
    full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"
    with short_errors(full_errors), ranks.lost_ranks():
        if _needs_hydra_main(arguments):
            sys.argv[1:] = map(quote_override, arguments)
            sweep = Sweep(arguments, reporting, full_errors=full_errors)
            code = _run_in_hydra_main(_Task(job, sweep, full_errors))
        else:
            code = _run_alone(job, compose_config(arguments))
        ranks.leave()
    if code:
        sys.exit(code)


def _running_command() -> str | None:
    """Return the name of the command whose module `python -m` has started, if it is one of ours."""
    module = ".".join(Path(sys.argv[0]).parts[-2:]).removesuffix(".py")
    return next((name for name, command in COMMANDS.items() if command.module == module), None)


def _needs_hydra_main(arguments: Sequence[str]) -> bool:
    """Return whether the command line may ask Hydra for more than a config, which `hydra.main` takes twice as long for.

    That is so with a flag, Hydra's own settings, a sweep's comma, or a user's file, which may hold such settings.
    """
    if any(re.search(r"^-|hydra|^[^\[{'\"]*,", each) for each in arguments):
        return True
    _, presets = split_overrides(arguments)
    return not all(is_shipped(*preset.split("=", 1)) for preset in presets)


def _run_alone(job: Job, config: Config) -> int:
    set_up_ranks(config)
    return _as_outcome(job(config)).code


def _as_outcome(result: Outcome | int | None) -> Outcome:
    return result if isinstance(result, Outcome) else Outcome(result or 0)


@dataclass
class _Task:
    """Runs a job on the config that Hydra has composed. A launcher may pickle it, and call it on another machine."""

    job: Job
    sweep: Sweep
    full_errors: bool
    code: int = 0  # Of a job that belongs to no sweep.

    def __call__(self, composed: DictConfig) -> float | None:
        settings = HydraConfig.get()
        set_up_output()
        restore_import_path()
        # Needed inside Hydra's wrapper too, or Hydra would first print all the overrides.
        with short_errors(self.full_errors), ranks.lost_ranks():
            if settings.mode == RunMode.MULTIRUN:
                return self.sweep.run_job(lambda config: _as_outcome(self.job(config)), composed, settings)
            plugins = list(filter(_PLUGIN.match, settings.overrides.hydra))
            require(not plugins, f"Hydra ignores {' and '.join(plugins)} in a single run. Add --multirun.")
            self.code = _run_alone(self.job, build_config(composed, settings))
        return None


def _run_in_hydra_main(task: _Task) -> int:
    """Let Hydra read the command line and run its jobs. Return their highest exit code."""
    sweep = task.sweep
    main = hydra.main(config_path="pkg://conf", config_name="config", version_base="1.3")(task)
    try:
        # Hydra passes errors on under HYDRA_FULL_ERROR, but would turn those of a callback into warnings.
        with env_override({"HYDRA_FULL_ERROR": "1"}), with_plugins(short_errors(False)(sweep.begin)):
            main()
    except Exception as error:
        if message := explain_submitit_error(error):
            sweep.conclude(is_complete=False)
            raise UserError(message) from error
        if not comes_of_failed_trials(error):
            raise
        return max(1, sweep.conclude())
    else:
        return max(task.code, sweep.conclude())
    finally:
        sweep.clean_up()
