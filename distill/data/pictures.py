"""Finds the images in a row, and puts a mark in its text for each, so that all later steps deal with text alone."""

import base64
import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import urllib3
from PIL import Image

from distill import first_line
from distill.data.conversation import IMAGE_MARK, Message, image_mark
from distill.data.fields import FIELDS
from distill.data.rows import BadRow, field_name, listed, pick, unpacked
from distill.images import Images

_PARTS = ("image", "image_url", "input_image")
# Where the vendors' parts and the image columns of data sets hold the picture.
_HOLDERS = ("image_url", "image", "source", "inlineData", "fileData", "bytes", "data", "url", "path", "fileUri")
_PLACEHOLDER = "<image>"
_MAX_DOWNLOAD, _LONGEST_PATH = 64 << 20, 1024


class RowImages:
    """Moves the images of one row into the store. Relative paths start at `folder`, or else at the working folder."""

    def __init__(self, images: Images, folder: Path, field_map: Mapping[str, str]) -> None:
        self._images, self._folder = images, folder
        self._columns = (field_map["images"],) if "images" in field_map else FIELDS["images"]
        self._beside: list[str] = []  # The marks of the images that stand beside the row's text.

    def taken_from(self, value: Any) -> Any:
        """Return a row or a part of it with text in place of each image part, and without its image columns."""
        inner = unpacked(value)
        if isinstance(inner, list):
            changed: Any = list(map(self.taken_from, inner))
        elif not isinstance(inner, dict) or "parameters" in inner or "arguments" in inner:  # Tools keep their fields.
            return value
        elif _is_part(inner):
            return {"type": "text", "text": self._mark(inner)}
        else:
            own = [key for key in inner if field_name(key) in map(field_name, self._columns)]
            changed = {key: self.taken_from(part) for key, part in inner.items() if key not in own}
            marks = [self._mark(image) for key in own for image in _each(inner[key])]
            if marks and "role" in inner:  # Ollama's messages have their own.
                changed["content"] = [*marks, changed.get("content")]
            else:
                self._beside += marks
        return value if changed == inner else changed

    def placed_in(self, messages: list[Message]) -> list[Message]:
        """Give the images of the columns to the messages: where those ask for one, or else to the first user turn."""
        waiting, text = iter(self._beside), "".join(message["content"] for message in messages)
        if not (places := text.count(_PLACEHOLDER)):
            first = next(message for message in messages if message["role"] == "user")
            return [m | {"content": "".join(waiting) + m["content"]} if m is first else m for m in messages]
        if places != len(self._beside):
            raise BadRow("the number of images differs from the number of places for them")
        return [m | {"content": re.sub(_PLACEHOLDER, lambda _: next(waiting), m["content"])} for m in messages]

    @property
    def has_columns(self) -> bool:
        return bool(self._beside)

    def _mark(self, value: Any) -> str:
        while isinstance(value := unpacked(value), dict):
            value = next(filter(None, (pick(value, key) for key in _HOLDERS)), None)
        if value is None:  # A part may only say where an image of the row's column belongs.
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
        if re.fullmatch(r"[A-Za-z0-9+/\r\n]{64,}=*\s*", text):
            return base64.b64decode(text), None
        name = Path(text.removeprefix("file://")[:_LONGEST_PATH]).expanduser()
        if not (path := next(filter(Path.is_file, (self._folder / name, name)), None)):
            raise BadRow("an image file that is missing", f"There is no {(self._folder / name).absolute()}.")
        return path.read_bytes(), path

    def _fetched(self, url: str) -> bytes:
        if not self._images.fetches:
            raise BadRow("an image at a URL", "Set data.fetch_images=true to download such images.")
        try:
            with urllib3.request("GET", url, timeout=30, retries=2, preload_content=False) as response:
                fault, content = response.status != 200 and f"Status {response.status}.", response.read(_MAX_DOWNLOAD)
        except urllib3.exceptions.HTTPError as error:
            fault = first_line(error)
        if fault:
            raise BadRow("an image that did not download", fault)
        return content


def _is_part(value: dict[str, Any]) -> bool:
    media = pick(value, "inlineData") or pick(value, "fileData")
    is_bedrocks = len(value) == 1 and pick(value, "image.source")
    return value.get("type") in _PARTS or bool(is_bedrocks) or str(pick(media, "mimeType")).startswith("image/")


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
