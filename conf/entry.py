"""Starts every command: parses Hydra's command line, sets up logging, and reports users' mistakes briefly."""

import io
import logging
import os
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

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

from conf.runs import chosen_by, public
from conf.schema import Config
from conf.traffic import for_engine_load, for_own_data
from conf.validate import PACKAGE_HEADER, explain, read_user_files, to_config
from distill import UserError, digest, first_line, log, printable, redacted
from distill.run import exit_on_signals, ranks

_TEXT_KEYS = (
    r"draft|(?:target|drafter|server)\.model|drafter\.init|target\.revision|(?:data|eval)\.(?:path|split)"
    r"|data\.template|server\.url|serve\.baseline_url|export\.report|(?:run|cache)\.dir"
    r"|serve\.(?:command|model|args)|eval\.(?:incumbent|sibling)"
)
_OPEN_KEYS = r"(?:(?:data|eval)\.fields|data\.template_args|server\.extra)[.=]"
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Raise target.shards, or lower eval.max_new_tokens or data.max_prompt_tokens. "
    "Those two start a training run anew; eval.run measures its best/ with them."
)
MISTAKES = (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError, torch.OutOfMemoryError)


def run_command(job: Callable[[Config], int | None], conclude: Callable[[], None] = lambda: None) -> None:
    """Run a job on the command line's config, then `conclude`, and exit with the code of the job.

    A sweep concludes once, and exits with its jobs' highest code.
    """
    codes = [0]
    # A sweep that is repeated keeps its group.
    group = f"sweep-{digest(sys.argv[1:])[:10]}"
    full_errors = os.environ.get("HYDRA_FULL_ERROR") == "1"

    @hydra.main(config_path="pkg://conf", config_name="config", version_base="1.3")
    @_short_errors(full_errors)  # Needed inside Hydra's wrapper too, or Hydra would first print all the overrides.
    @ranks.lost_ranks()
    def composed(values: DictConfig) -> None:
        sweeping = HydraConfig.get().mode == RunMode.MULTIRUN
        if sweeping:  # Hydra has copied the command line into this file, with any secret. Nothing reads it.
            Path(HydraConfig.get().sweep.dir, "multirun.yaml").unlink(missing_ok=True)
        config = checked_config(values, HydraConfig.get())
        config.wandb.group = config.wandb.group or (group if sweeping else None)
        ranks.connect(config.target.shards, config.runtime.device, config.distributed.timeout_minutes)
        _set_up_logging()
        if sweeping:
            config.label = _swept(public(config.overrides))
            log.info("\nJob %d of the sweep: %s", HydraConfig.get().job.num + 1, printable(config.label))
        try:
            codes.append(job(config) or 0)
        except UserError as error:
            if not sweeping or ranks.count() > 1:  # The other ranks may not have failed.
                raise
            print(traceback.format_exc() if full_errors else f"Error: {error_message(error)}", file=sys.stderr)
            codes.append(1)

    if isinstance(sys.stdout, io.TextIOWrapper):  # A batch job's locale may know only ASCII.
        sys.stdout.reconfigure(errors="backslashreplace")
    _set_up_logging()
    sys.argv[1:] = map(quote_override, sys.argv[1:])
    exit_on_signals()
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then passes errors on, instead of printing them.
    try:
        with _short_errors(full_errors), ranks.lost_ranks():
            composed()
            conclude()
            ranks.leave()
    finally:
        os.environ["HYDRA_FULL_ERROR"] = str(int(full_errors))
    if max(codes):
        sys.exit(max(codes))


def _swept(overrides: Sequence[str]) -> str:
    """Join those of a job's overrides that its sweep varies, on the command line or in a file."""
    asked = [each for each in sys.argv[1:] if re.match(r"[+~]*\w[\w./@]*=", each)]
    parsed = OverridesParser.create().parse_overrides(asked)
    fixed = {each.get_key_element() for each in parsed if not each.is_sweep_override()}
    return " ".join([each for each in overrides if each.partition("=")[0] not in fixed] or overrides)


def checked_config(values: DictConfig, hydra_settings: Any) -> Config:
    """Turn what Hydra composed into a checked config, with the experiment's name and the keys that the user set."""
    runtime = hydra_settings.runtime
    folders = [Path(source.path) for source in runtime.config_sources if source.schema == "file"]
    own = read_user_files(runtime.choices, folders)
    config = to_config(values)
    config.overrides = tuple(re.sub(r"='([^\s',]*)'$", r"=\1", each) for each in hydra_settings.overrides.task)
    keys, presets = chosen_by(config.overrides)
    config.given = frozenset(own.keys | keys)
    config.presets = tuple(sorted([*own.presets, *presets]))
    if config.drafter.init and config.drafter.new_vocabulary is None and config.is_given("drafter.vocab_size"):
        config.drafter.new_vocabulary = True  # A preset's size, unlike the user's, is no reason to change a saved one.
    config.run.name = config.run.name or runtime.choices.get("experiment")
    config.wandb.group = config.wandb.group or os.environ.get("WANDB_RUN_GROUP") or None
    return for_engine_load(for_own_data(config))


@contextmanager
def _short_errors(full_errors: bool) -> Iterator[None]:
    """Exit with a message in place of a traceback, unless the user asks for `full_errors`."""
    try:
        yield
    except MISTAKES as error:
        if full_errors:
            raise
        sys.exit(f"Error: {error_message(error)}")
    except KeyboardInterrupt:
        print("\nInterrupted. The same command resumes.", file=sys.stderr)
        sys.exit(130)


def error_message(error: BaseException) -> str:
    """Return a message for a user's mistake that names its cause and its fix."""
    return str(redacted(_explained(error)))


def _explained(error: BaseException) -> str:
    cause = error.__cause__ or error.__context__
    if isinstance(error, torch.OutOfMemoryError):
        return _OUT_OF_MEMORY
    if isinstance(error, OverrideParseException):
        return f"Cannot parse the override {error.override}. Write key=value, and quote odd text: \"key='a b'\"."
    if isinstance(error, OmegaConfBaseException):
        return explain(error)
    if isinstance(error, HydraException) and isinstance(cause, OmegaConfBaseException):
        return explain(cause)
    if isinstance(error, HydraException) and re.search(r"Could not override '\w+@experiment", str(error)):
        return f"{first_line(error)} {PACKAGE_HEADER}"
    if isinstance(error, HydraException):
        return str(error).split("Config search path:")[0].strip() + (f"\n{first_line(cause)}" if cause else "")
    return str(error)


def quote_override(argument: str) -> str:
    """Quote paths and names, which Hydra's grammar may refuse or read as numbers. A comma still means a sweep."""
    if re.match(_OPEN_KEYS, argument):
        return f"++{argument}"  # These sections take any key, and Hydra refuses a new key without a +.
    match = re.fullmatch(rf"({_TEXT_KEYS})=([^'\",$\\]+)", argument)
    if not match or re.fullmatch(r"null|\[.*\]|\{.*:.*\}", match[2]):
        return argument
    return f"{match[1]}='{match[2]}'"


def _set_up_logging() -> None:
    logging.basicConfig(format="%(message)s", level=logging.WARNING)
    log.setLevel(logging.INFO if ranks.is_main() else logging.ERROR)
    transformers.logging.disable_progress_bar()
