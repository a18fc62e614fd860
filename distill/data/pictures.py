"""Finds the images in a row, and puts a mark in its text for each, so that all later steps deal with text alone."""

import base64
import io
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import urllib3
from PIL import Image

from distill import first_line
from distill.data.conversation import IMAGE_MARK, Chat, Message, Turn, image_mark
from distill.data.fields import ENVELOPES, FIELDS, PROMPTS, holds_messages, prompt_fields
from distill.data.rows import BadRow, field_name, listed, named, pick, unpacked
from distill.images import Images

_PARTS = ("image", "image_url", "input_image")
# Where the vendors' parts and the image columns of data sets hold the picture.
_HOLDERS = ("image_url", "image", "source", "inlineData", "fileData", "bytes", "data", "url", "path", "fileUri")
_PLACEHOLDER = "<image>"
_MAX_DOWNLOAD = 64 << 20


class RowImages:
    """Moves the images of one row into the store. Relative paths start at `folder`, or else at the working folder."""

    def __init__(self, images: Images, folder: Path, field_map: Mapping[str, str]) -> None:
        self._images = images
        self._folder = folder
        self._columns = [field_map["images"]] if "images" in field_map else FIELDS["images"]
        mapped = (path for name, path in field_map.items() if name in PROMPTS)
        self._routes = prompt_fields({}) | {
            field_name(key) for path in (*ENVELOPES, *mapped) for key in path.split(".")
        }
        self._beside: list[str] = []  # The marks of the images that stand beside the row's text.
        self.has_columns = False  # Whether the row has a column for images, or a part that refers to one.

    def taken_from(self, value: Any) -> Any:
        """Return a row with text in place of each image part, and without its image columns.

        Only the fields that lead to a prompt are opened, so other JSON in a row stays as it is.
        """
        if isinstance(value, list):
            return [self._in_message(entry) if isinstance(entry, dict) else entry for entry in value]
        if not isinstance(value, dict):
            return value
        fields, marks = self._without_columns(value)
        self._beside = self._beside + marks
        self.has_columns = self.has_columns or fields is not value
        return {
            key: self._along(key, part) if field_name(key) in self._routes else part for key, part in fields.items()
        }

    def placed_in(self, content: Chat | tuple[Turn, ...]) -> Chat | tuple[Turn, ...]:
        """Give the images of the columns to a chat: where it asks for one, or else to its first user turn."""
        if isinstance(content, Chat):
            messages = [*content.messages, *({"content": t} for t in content.pending)]
            count = len(content.messages)
            messages = self._placed(messages)
            pending = tuple(message["content"] for message in messages[count:])
            return replace(content, messages=messages[:count], pending=pending, raw=content.raw and not self._beside)
        if self._beside:
            raise BadRow("images beside token ids", "Give the prompt as text.")
        return content

    def _placed(self, messages: list[Message]) -> list[Message]:
        waiting = iter(self._beside)
        text = "".join(message["content"] for message in messages)
        if not (places := text.count(_PLACEHOLDER)):
            first = next(message for message in messages if message["role"] == "user")
            return [m | {"content": "".join(waiting) + m["content"]} if m is first else m for m in messages]
        if places != len(self._beside):
            fix = "If their column has another name, set data.fields.images."
            raise BadRow("the number of images differs from the number of places for them", fix)
        return [m | {"content": re.sub(_PLACEHOLDER, lambda _: next(waiting), m["content"])} for m in messages]

    def _along(self, key: str, value: Any) -> Any:
        """Go on into a field that holds messages or a request, also as text. A prompt may well be other JSON."""
        inner = unpacked(value)
        if isinstance(inner, dict):
            is_request = field_name(key) not in FIELDS["prompt"] and not self._routes.isdisjoint(named(inner))
            return self.taken_from(inner) if is_request else value
        return self.taken_from(inner) if isinstance(value, list) or holds_messages(inner) else value

    def _in_message(self, entry: dict[str, Any]) -> dict[str, Any]:
        if _is_part(entry):
            return {"type": "text", "text": self._mark(entry)}
        fields, marks = self._without_columns(entry) if entry.get("role") == "user" else (entry, [])  # As in Ollama.
        own = {key: self.taken_from(part) for key in ("content", "parts") if isinstance(part := fields.get(key), list)}
        return fields | own | ({"content": [*marks, (fields | own).get("content")]} if marks else {})

    def _without_columns(self, fields: dict[str, Any]) -> tuple[dict[str, Any], list[str]]:
        """Split off the image columns. The first that has any counts, as the others tend to name the same images."""
        images: list[Any] = []
        for column in self._columns:
            fields, cell = _popped(fields, *map(field_name, column.split(".")))
            images = images or _each(cell)
        return fields, list(map(self._mark, images))

    def _mark(self, value: Any) -> str:
        while isinstance(value := unpacked(value), dict):
            value = next(filter(None, (pick(value, key) for key in _HOLDERS)), None)
        if value is None:  # A part may only say where an image of the row's column belongs.
            self.has_columns = True
            return _PLACEHOLDER
        try:
            return image_mark(self._images.add(*self._read(value)))
        except (Image.UnidentifiedImageError, Image.DecompressionBombError, ValueError, SyntaxError, OSError) as error:
            if isinstance(error, OSError) and error.errno:  # The system's own, such as a full disk.
                raise
            raise BadRow("an image that does not decode", "Save it as PNG, JPEG or WebP.") from None

    def _read(self, value: Any) -> tuple[bytes, Path | None]:
        if isinstance(value, Image.Image):  # The datasets library has decoded it.
            value.convert("RGBA").save(file := io.BytesIO(), "PNG", exif=value.getexif())
            return file.getvalue(), None
        text = str(value)
        if re.match(r"(?i)https?://", text):
            return self._fetched(text), None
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

    def _fetched(self, url: str) -> bytes:
        if not self._images.fetches:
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


def _is_part(value: dict[str, Any]) -> bool:
    media = pick(value, "inlineData") or pick(value, "fileData")
    is_bedrocks = len(value) == 1 and pick(value, "image.source")
    return value.get("type") in _PARTS or bool(is_bedrocks) or str(pick(media, "mimeType")).startswith("image/")


def _popped(fields: dict[str, Any], name: str, *deeper: str) -> tuple[dict[str, Any], Any]:
    """Return a row without the field at a path, and that field. A row that has none is returned itself."""
    for key in (key for key in fields if field_name(key) == name):
        if not deeper:
            return {other: part for other, part in fields.items() if other != key}, fields[key]
        if isinstance(inner := unpacked(fields[key]), dict):
            rest, cell = _popped(inner, *deeper)
            return fields if rest is inner else fields | {key: rest}, cell
    return fields, None


def _each(value: Any) -> list[Any]:
    return [image for image in listed(value) if image == image and image]  # NaN is an empty cell.


def with_image_parts(messages: list[Message]) -> list[Message]:
    """Turn the marks in messages into the image parts that chat templates know."""

    def parts(content: Any) -> list[Any]:
        if isinstance(content, list):
            return [new for part in content for new in (parts(part["text"]) if "text" in part else [part])]
        pieces = enumerate(IMAGE_MARK.split(content))
        return [{"type": "image"} if odd % 2 else {"type": "text", "text": text} for odd, text in pieces if text]

    def has_one(content: Any) -> bool:
        texts = [content] if isinstance(content, str) else [part.get("text", "") for part in content]
        return any(map(IMAGE_MARK.search, texts))

    return [m | {"content": parts(m["content"])} if has_one(m["content"]) else m for m in messages]
