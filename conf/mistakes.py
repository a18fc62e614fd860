"""Turns the errors that a user's mistake causes into short messages."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from hydra.errors import HydraException, OverrideParseException
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from conf.compose import PACKAGE_HEADER, explain_key_error
from distill import UserError, first_line, redacted
from distill.run import ranks

MISTAKES = (UserError, HydraException, OmegaConfBaseException, YAMLError, OSError, torch.OutOfMemoryError)
_OUT_OF_MEMORY = (
    "The GPU ran out of memory. Set features.mode=engine, or lower eval.max_new_tokens or data.max_prompt_tokens. "
    "Those two start a training run anew; `draftsmith eval` measures its best/ with them."
)


@contextmanager
def short_errors(full_errors: bool) -> Iterator[None]:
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


@contextmanager
def user_errors() -> Iterator[None]:
    """Raise whatever a command would print as a short message as a `UserError` with that message."""
    try:
        with ranks.lost_ranks():
            yield
    except UserError:
        raise
    except MISTAKES as error:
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
    if plugin := re.search(r"Could not find 'hydra/\w+/(submitit(?=_local'|_slurm')|optuna(?='))", str(error)):
        return f"Hydra's plugin for {plugin[1]} is not installed. Run: pip install 'draftsmith[{plugin[1]}]'"
    message = str(error).split("Config search path:")[0].strip()
    return f"{message}\n{first_line(cause)}" if cause else message
