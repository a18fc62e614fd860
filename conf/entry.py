"""Starts every command: reads the command line, runs one job or a sweep, and reports users' mistakes briefly."""

import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import hydra
import torch
import transformers
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException, OverrideParseException
from hydra.types import RunMode
from omegaconf import DictConfig
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from conf.compose import PACKAGE_HEADER, build_config, compose_config, explain_key_error, is_shipped, quote_override
from conf.help import COMMANDS, asks_for_help, command_help
from conf.runs import public_overrides, split_overrides
from conf.schema import Config
from distill import UserError, digest, first_line, log, printable, redacted
from distill.run import exit_on_signals, ranks

Job = Callable[[Config], int | None]  # It returns its exit code.

_MISTAKES = (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError, torch.OutOfMemoryError)
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Raise target.shards, or lower eval.max_new_tokens or data.max_prompt_tokens. "
    "Those two start a training run anew; `draftsmith eval` measures its best/ with them."
)


def run_command(job: Job, conclude: Callable[[], None] = lambda: None) -> None:
    """Run a job on the command line's config, then `conclude`, and exit with the code of the job.

    A sweep concludes once, and exits with its jobs' highest code.
    """
    arguments = sys.argv[1:]
    if asks_for_help(arguments) and (command := _running_command()):
        print(command_help(command))
        return
    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may know only ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    _set_up_logging()
    exit_on_signals()
    full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"
    with _short_errors(full_errors), ranks.lost_ranks():
        if _needs_hydra_main(arguments):
            code = _run_in_hydra_main(job, full_errors)
        else:
            code = _run_job(job, compose_config(arguments))
        conclude()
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


def _run_job(job: Job, config: Config, heading: str | None = None) -> int:
    ranks.connect(config.target.shards, config.runtime.device, config.distributed.timeout_minutes)
    _set_up_logging()  # Only the main rank logs, and the ranks are known once they are connected.
    if heading:
        log.info("\n%s", heading)
    return job(config) or 0


def _run_in_hydra_main(job: Job, full_errors: bool) -> int:
    """Let Hydra read the command line and run its jobs. Return their highest exit code."""
    codes = [0]
    group = f"sweep-{digest(sys.argv[1:])[:10]}"  # A sweep that is repeated keeps its W&B group.

    @hydra.main(config_path="pkg://conf", config_name="config", version_base="1.3")
    @_short_errors(full_errors)  # Needed inside Hydra's wrapper too, or Hydra would first print all the overrides.
    @ranks.lost_ranks()
    def main(composed: DictConfig) -> None:
        if HydraConfig.get().mode == RunMode.MULTIRUN:
            codes.append(_run_sweep_job(job, composed, group=group, full_errors=full_errors))
        else:
            codes.append(_run_job(job, build_config(composed, HydraConfig.get())))

    sys.argv[1:] = map(quote_override, sys.argv[1:])
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, instead of printing them.
    try:
        main()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = "1" if full_errors else "0"
    return max(codes)


def _run_sweep_job(job: Job, composed: DictConfig, *, group: str, full_errors: bool) -> int:
    """Run one job of a sweep, which goes on if the job fails."""
    hydra_settings = HydraConfig.get()
    # Hydra has copied the command line into this file, with any secret. Nothing reads it.
    Path(hydra_settings.sweep.dir, "multirun.yaml").unlink(missing_ok=True)
    config = build_config(composed, hydra_settings)
    config.wandb.group = config.wandb.group or group
    config.label = _sweep_label(public_overrides(config.overrides))
    try:
        return _run_job(job, config, f"Job {hydra_settings.job.num + 1} of the sweep: {printable(config.label)}")
    except UserError as error:
        if ranks.count() > 1:  # The other ranks may not have failed.
            raise
        print(traceback.format_exc() if full_errors else f"Error: {error_message(error)}", file=sys.stderr)
        return 1


def _sweep_label(overrides: Sequence[str]) -> str:
    """Join those of a job's overrides that its sweep varies, on the command line or in a file."""
    asked = [each for each in sys.argv[1:] if re.match(r"[+~]*\w[\w./@]*=", each)]
    parsed = OverridesParser.create().parse_overrides(asked)
    fixed = {each.get_key_element() for each in parsed if not each.is_sweep_override()}
    varied = [each for each in overrides if each.partition("=")[0] not in fixed]
    return " ".join(varied or overrides)


def _set_up_logging() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO if ranks.is_main() else logging.ERROR)
    transformers.logging.disable_progress_bar()


@contextmanager
def _short_errors(full_errors: bool) -> Iterator[None]:
    """Exit with a message in place of a traceback, unless the user asks for `full_errors`."""
    try:
        yield
    except _MISTAKES as error:
        if full_errors:
            raise
        sys.exit(f"Error: {error_message(error)}")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)


@contextmanager
def user_errors() -> Iterator[None]:
    """Raise whatever a command would print as a short message as a `UserError` with that message."""
    try:
        with ranks.lost_ranks():
            yield
    except UserError:
        raise
    except _MISTAKES as error:
        raise UserError(error_message(error)) from error


def error_message(error: BaseException) -> str:
    """Return a message for a user's mistake that names its cause and its fix, and holds no secret."""
    return str(redacted(_explain(error)))


def _explain(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error, OverrideParseException):
        return f"Cannot parse the override {error.override}. Write key=value, and quote odd text: \"key='a b'\"."
    if isinstance(error, OmegaConfBaseException):
        return explain_key_error(error)
    if not isinstance(error, HydraException):
        return str(error)
    cause = error.__cause__ or error.__context__
    if isinstance(cause, OmegaConfBaseException):
        return explain_key_error(cause)
    if re.search(r"Could not override '\w+@experiment", str(error)):
        return f"{first_line(error)} {PACKAGE_HEADER}"
    message = str(error).split("Config search path:")[0].strip()
    return f"{message}\n{first_line(cause)}" if cause else message
