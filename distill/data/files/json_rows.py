"""Reads rows from JSON that holds a value per line, one array, or indented values one after another."""

import json
import re
from collections.abc import Collection
from typing import Any, TextIO

from distill import UserError
from distill.data import values
from distill.data.files.lines import bounded_lines
from distill.data.rows.fields import prompt_columns
from distill.data.values import BadRow, Rows, field_name, too_deep, too_large

CHUNK_CHARACTERS = 1 << 16
_WRAPPERS = ("data", "rows", "records", "examples", "prompts")  # Keys under which one object holds all the rows.
_BETWEEN = re.compile(r"[\s,\ufeff`]*")
_ASIDES = re.compile(r"(\s*(```|//|#).*\n?)*+\s*")  # Comments, and the fence of a block copied from a chat.


def read_json_rows(file: TextIO, head: str, *, name: str, columns: Collection[str]) -> Rows:
    """Read the rows of a file that begins with `head`. `columns` are those that could hold a prompt."""
    own = {*prompt_columns({}), *(path.partition(".")[0] for path in columns), *columns}
    for number, value in _json_values(file, head, name):
        yield from ((number, row) for row in _wrapped_rows(value, own) or [value])


def _wrapped_rows(value: Any, own: set[str]) -> list[Any]:
    """Return the rows that a wrapper object holds, or none if it has `own` fields and so is a row itself."""
    keys = [key for key in _WRAPPERS if isinstance(value.get(key), list)] if isinstance(value, dict) else []
    if len(keys) != 1 or not own.isdisjoint(map(field_name, value)):
        return []
    kinds = (dict, str) if keys == ["prompts"] or len(value) == 1 else (dict,)
    held: list[Any] = value[keys[0]]
    return held if all(isinstance(row, kinds) and not (isinstance(row, dict) and "role" in row) for row in held) else []


def _json_values(file: TextIO, head: str, name: str) -> Rows:
    start = next(_ASIDES.finditer(head)).end()
    above = head.count("\n", 0, start)
    first, _, rest = head[start:].partition("\n")
    lists_by_line = rest.lstrip().startswith(("[", "{")) and isinstance(_parse(first), list)
    if re.match(r'\[\s*([][{"]|$)', first) and not lists_by_line:
        return _decode_values(file, name, above, in_array=True)
    if first.startswith("{") and first.rstrip().endswith(("{", "[")):
        return _decode_values(file, name, above, in_array=False)
    numbered = bounded_lines(file, name)
    lines = ((n, line) for n, line in numbered if isinstance(line, BadRow) or not _ASIDES.fullmatch(line))
    return ((number, line if isinstance(line, BadRow) else _parse(line)) for number, line in lines)


def _parse(line: str) -> Any:
    try:
        return json.loads(line.strip().removesuffix(","))
    except ValueError:
        return BadRow("not valid JSON", 'Each line should be an object such as {"prompt": "..."}.')
    except RecursionError:
        return too_deep()


def _decode_values(file: TextIO, name: str, above: int, *, in_array: bool) -> Rows:
    """Yield JSON values with their line numbers, decoding one at a time so that the file need not fit in memory."""
    for _ in range(above):
        file.readline()
    decoder = json.JSONDecoder()
    text = ""
    at = 0
    line = above + 1
    ended = False
    opened = False
    while True:
        start = next(_BETWEEN.finditer(text, at)).end()
        line += text.count("\n", at, start)
        at = start
        if in_array and text.startswith("]" if opened else "[", at):
            at += 1
            opened = not opened
            continue
        try:
            value, end = decoder.raw_decode(text, at)
        except RecursionError:
            raise UserError(f"{name}:{line}: this row is {too_deep()}. Remove it.") from None
        except ValueError as error:
            # Past a fault there is no telling where the next row begins, so only a cut at the end is survived.
            near_end = len(text) - getattr(error, "pos", 0) < 12
            cut = isinstance(error, json.JSONDecodeError) and (near_end or "Unterminated" in error.msg)
            if not cut or len(text) - at > values.MAX_CHARACTERS:
                fault = too_large() if cut else f"not valid JSON ({getattr(error, 'msg', error)})"
                fix = too_large().fix if cut else "Mend or remove it."
                raise UserError(f"{name}:{line}: the row that begins here is {fault}. {fix}") from None
            if ended:
                if opened or at < len(text):
                    yield line, BadRow("the file is cut off")
                return
            more = file.read(max(CHUNK_CHARACTERS, len(text) - at))
            text = text[at:] + more
            at = 0
            ended = not more
            continue
        yield line, value
        line += text.count("\n", at, end)
        at = end
