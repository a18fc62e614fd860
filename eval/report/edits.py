"""Writes a Markdown file again without losing what the user has added to it."""

import re
from pathlib import Path

from distill import digest, log, redacted, write_text

_MARK = "<!-- Draftsmith wrote the text above ({}), and keeps yours below. -->\n"
_MARKED = re.compile(re.escape(_MARK).replace(re.escape("{}"), "([0-9a-f]{8})").replace("\\\n", "\n?"))


def write_keeping_edits(path: Path, text: str) -> None:
    """Replace our part of the file, and keep the user's text after it. If ours was edited, write beside the file."""
    text = redacted(text) + "\n"
    users = _users_part(path.read_text("utf-8-sig", "replace"), text) if path.exists() else ""
    if users is None:
        log.warning("%s has edits or is from an earlier release, so the new text goes to %s.", path, beside(path).name)
        write_keeping_edits(beside(path), text.removesuffix("\n"))
    else:
        write_text(path, text + _MARK.format(digest(text)[:8]) + users, verbatim=True, is_model=True)


def beside(path: Path) -> Path:
    return path.with_suffix(f".new{path.suffix}")


def _users_part(old: str, new: str) -> str | None:
    """Return the text after our mark, or None if replacing the rest could lose some of the user's."""
    if not (mark := _MARKED.search(old)):
        return "" if set(old.splitlines()) <= set(new.splitlines()) else None
    return old[mark.end() :] if digest(old[: mark.start()])[:8] == mark[1] else None
