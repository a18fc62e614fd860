"""Moves a row's images into the store, and gives a mark for each, so that all later steps deal with text alone."""

import base64
import io
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import urllib3
from PIL import Image

from distill import first_line
from distill.data.conversation import Chat, Content, Message, image_mark
from distill.data.values import BadRow, as_list, count_characters, field_name, is_null, pick, unpack, walk
from distill.data.vendors import WORDS
from distill.data.vendors.base import Fields
from distill.images import Images

COLUMNS = ("images", "image", "image_path", "image_paths", "image_url", "image_urls")

_HOLDERS = (*WORDS.image_holders, "bytes", "data", "url", "path")
_PLACEHOLDER = "<image>"
_MAX_DOWNLOAD = 64 << 20


class RowImages:
    """Stores the images of one row. Relative paths start at `folder`, or else at the working folder.

    An image comes as a part of a message, or in a column: the one at the path `column`, or else one of `COLUMNS`.
    """

    def __init__(self, store: Images, folder: Path, column: str | None = None) -> None:
        self._store = store
        self._folder = folder
        self._columns = COLUMNS if column is None else [column]
        self._beside: list[str] = []  # The marks of the images that stand beside the row's text.
        self._has_columns = False  # Whether the row has a column for images, or a part that refers to one.
        self.characters = 0  # Of the row, that its images take up.

    def take_part(self, image: Any) -> str:
        """Return the text that stands for an image part."""
        self.characters += count_characters(image)
        return self._mark(image)

    def take_message_columns(self, entry: Fields) -> Fields:
        """Move the images that a message has in a column of its own to the start of its content."""
        fields, marks = self._split_columns(entry)
        return fields | {"content": [*marks, fields.get("content")]} if marks else fields

    def take_row_columns(self, row: Fields) -> Fields:
        """Return a row or a request without its image columns. `place_columns` then gives them to the chat."""
        fields, marks = self._split_columns(row)
        self._beside += marks
        self._has_columns = self._has_columns or fields is not row
        return fields

    def place_columns(self, content: Content) -> Content:
        """Give the images of the columns to a chat: where it asks for one, or else to its first user turn."""
        if not isinstance(content, Chat):
            if self._beside:
                raise BadRow("images beside token ids", "Give the prompt as text.")
            return content
        if not self._has_columns:
            return content
        count = len(content.messages)
        messages = self._insert_marks([*content.messages, *({"content": text} for text in content.pending)])
        pending = tuple(message["content"] for message in messages[count:])
        return replace(content, messages=messages[:count], pending=pending, raw=content.raw and not self._beside)

    def _insert_marks(self, messages: list[Message]) -> list[Message]:
        waiting = iter(self._beside)
        places = "".join(message["content"] for message in messages).count(_PLACEHOLDER)
        if not places:
            first = next(message for message in messages if message["role"] == "user")
            return [m | {"content": "".join(waiting) + m["content"]} if m is first else m for m in messages]
        if places != len(self._beside):
            fix = "If their column has another name, set data.fields.images."
            raise BadRow("the number of images differs from the number of places for them", fix)
        return [m | {"content": re.sub(_PLACEHOLDER, lambda _: next(waiting), m["content"])} for m in messages]

    def _split_columns(self, fields: Fields) -> tuple[Fields, list[str]]:
        """Split off the image columns. The first that has any counts, as the others tend to name the same images."""
        images: list[Any] = []
        for column in self._columns:
            if steps := walk(fields, column, _key_by_name):
                fields, cell = _remove_field(steps)
                self.characters += count_characters(cell)
                images = images or [image for image in as_list(cell) if image and not is_null(image)]
        return fields, list(map(self._mark, images))

    def _mark(self, value: Any) -> str:
        while isinstance(value := unpack(value), dict):
            value = next(filter(None, (pick(value, key) for key in _HOLDERS)), None)
        if value is None:  # A part may only say where an image of the row's column belongs.
            self._has_columns = True
            return _PLACEHOLDER
        try:
            content, path = self._read(value)
            return image_mark(self._store.add(content, path))
        except (Image.UnidentifiedImageError, Image.DecompressionBombError, ValueError, SyntaxError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The system's own, such as a full disk.
                raise
            raise BadRow("an image that does not decode", "Save it as PNG, JPEG or WebP.") from None

    def _read(self, value: Any) -> tuple[bytes, Path | None]:
        if isinstance(value, Image.Image):  # The datasets library has decoded it.
            file = io.BytesIO()
            value.convert("RGBA").save(file, "PNG", exif=value.getexif())
            return file.getvalue(), None
        text = str(value)
        if re.match(r"(?i)https?://", text):
            return self._download(text), None
        if text.startswith("data:"):
            return base64.b64decode(text.partition(",")[2]), None
        if "\0" in text:  # A table's bytes, which its reader took for text.
            return text.encode(errors="surrogateescape"), None
        name = Path(os.path.expanduser(text.removeprefix("file://")))  # noqa: PTH111  Unlike Path's, it takes any text.
        if path := next(filter(os.path.isfile, (self._folder / name, name)), None):
            return path.read_bytes(), path
        if re.fullmatch(r"[\w+/\r\n-]{64,}=*\s*", text, re.ASCII):
            return base64.b64decode(text.replace("-", "+").replace("_", "/") + "=="), None
        raise BadRow("an image file that is missing", f"There is no {str((self._folder / name).absolute())[:200]}.")

    def _download(self, url: str) -> bytes:
        if not self._store.fetches:
            raise BadRow("an image at a URL", "Set data.fetch_images=true to download such images.")
        try:
            with urllib3.request("GET", url, timeout=30, retries=2, preload_content=False) as response:
                fault = response.status != 200 and f"Status {response.status}."
                content = response.read(_MAX_DOWNLOAD)
        except urllib3.exceptions.HTTPError as error:
            fault = first_line(error)
        if fault:
            raise BadRow("an image that did not download", fault)
        return content


def _key_by_name(parent: Any, name: str) -> Any:
    """Find a column, even an empty one."""
    keys = parent if isinstance(parent, dict) else ()
    wanted = field_name(name)
    return next((key for key in keys if field_name(key) == wanted), None)


def _remove_field(steps: Sequence[tuple[Fields, str]]) -> tuple[Fields, Any]:
    """Return a copy of the object that a walk began at, without the field that it ended at, and that field."""
    *above, (parent, last) = steps
    rest = {key: value for key, value in parent.items() if key != last}
    for holder, key in reversed(above):
        rest = holder | {key: rest}
    return rest, parent[last]
