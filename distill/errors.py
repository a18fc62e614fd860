"""Defines the log, and the error that commands print without a traceback."""

import logging

from distill.secrets import redacted

log = logging.getLogger("draftsmith")


def _hide_secrets(record: logging.LogRecord) -> bool:
    record.msg = redacted(record.getMessage())
    record.args = None
    return True


log.addFilter(_hide_secrets)


class UserError(Exception):
    """Reports a mistake that the user can mend. The message names the cause and the fix."""

    def __str__(self) -> str:
        return str(redacted(super().__str__()))


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, for quoting, or its type's name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
