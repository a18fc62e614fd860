"""How the product reports to its user: the log, and the error that commands print without a traceback."""

import logging

log = logging.getLogger("draftsmith")


class UserError(Exception):
    """A mistake that the user can mend. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise UserError(message)


def first_line(error: BaseException) -> str:
    """The part of a library's error that is worth quoting."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
