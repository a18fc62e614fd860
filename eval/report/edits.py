"""Writes a Markdown file again without losing what the user has added to it."""

import re
from pathlib import Path

from distill import digest, log, redacted, write_text

_MARK = "<!-- Draftsmith wrote the text above ({}), and keeps yours below. -->\n"
_MARKED = re.compile(re.escape(_MARK).replace(re.escape("{}"), "([0-9a-f]{8})").replace("\\\n", "\n?"))


def write_keeping_edits(path: Path, text: str, sign: str) -> None:
    """Replace our part of the file, and keep the user's text after it. If ours was edited, write beside the file.

    A file with no mark is one of ours if it holds `sign`.
    """
    text = redacted(text) + "\n"
    old = path.read_text("utf-8-sig", "replace") if path.exists() else ""
    mark = _MARKED.search(old)
    if mark and digest(old[: mark.start()])[:8] == mark[1]:
        users = old[mark.end() :]
    elif not old:
        users = ""
    elif not mark and sign in old:
        users = _set_aside(path, redacted(old), text)
    else:
        beside = path.with_suffix(f".new{path.suffix}")
        log.warning("%s has your edits, so it is left alone, and the new text is in %s.", path.name, beside.name)
        write_keeping_edits(beside, text.removesuffix("\n"), sign)
        return
    write_text(path, text + _MARK.format(digest(text)[:8]) + users, verbatim=True, is_model=True)


def _set_aside(path: Path, old: str, new: str) -> str:
    """Keep a copy of a file in which edits cannot be told from our earlier text. Return what was added at its end."""
    ours = set(new.splitlines()) - {""}
    lines = old.splitlines(keepends=True)
    if set(old.splitlines()) - {""} <= ours:
        return ""
    copy = path.with_suffix(f".old{path.suffix}")
    if copy.exists():
        copy = path.with_suffix(f".old-{digest(old)[:8]}{path.suffix}")
    write_text(copy, old, is_model=True)
    log.info("The earlier %s is kept as %s.", path.name, copy.name)
    last = max((number for number, line in enumerate(lines) if line.rstrip("\n") in ours), default=-1)
    return "".join(lines[last + 1 :])
