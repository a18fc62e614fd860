"""Keeps the images of prompts by their content, and runs the target's processor on them."""

import hashlib
import io
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from distill.errors import UserError, require
from distill.files import FORMAT_VERSION, atomic, digest, read_json, write_json
from distill.marks import Prompt, image_key, mark_image, strip_marks

KEY_BYTES = 16  # Of a `digest`.
_PATHS = 8  # The most files that are remembered for one image.
_RESTORE = "Run `draftsmith prepare` with the same settings, which reads the images again."


@dataclass
class Images:
    """Turns a text with its images into a marked prompt, and such prompts back into the model's inputs.

    The folder holds a record for each prompt and each image. It holds the bytes of only those that came in a row.
    """

    root: Path
    target: Any  # A `Pretrained` with a processor.
    options: dict[str, Any] = field(default_factory=dict)  # Arguments of the processor.
    fetches: bool = False  # Whether an image may come from a URL.
    used: bool = False  # Whether any prompt has had an image.

    @cached_property
    def folder(self) -> Path:
        return self.root / f"images-v{FORMAT_VERSION}"

    def add(self, content: bytes, path: Path | None = None) -> str:
        """Record an image, which is the file at `path` or else is copied, and return its name."""
        decode_image(content)
        name = _name(content)
        file = path or self._place(name, "image")
        if not file.exists():
            with atomic(file) as scratch:
                scratch.write_bytes(content)
        known = self._read(name)["paths"] if self._place(name).exists() else []  # Other runs may depend on those.
        if str(file.absolute()) not in known[:1]:
            self._write(name, {"paths": list(dict.fromkeys([str(file.absolute()), *known]))[:_PATHS]})
        return name

    def prompt(self, text: str, names: Sequence[str]) -> Prompt:
        """Process a rendered prompt with the named images, and return its ids with their mark."""
        self.used = True
        record = {"text": text, "images": list(names)}
        ids = self._run_processor([record])["input_ids"][0].tolist()
        token = self.target.image_token
        if token not in ids:
            raise ValueError("the chat template leaves its images out")
        key = digest([record, self.options, self.target.processor_key])
        self._write(key, record)
        ids[ids.index(token)] = mark_image(token, int(key, 16))
        return tuple(ids)

    def inputs(self, texts: Sequence[Sequence[int]]) -> Any:
        """Return the processor's output, padded on the left, for the marked prompts that these ids begin with."""
        inputs = self._run_processor(list(map(self._prompt_record, texts)))
        for ids, own, mask in zip(texts, inputs["input_ids"], inputs["attention_mask"], strict=True):
            prompt = own[mask.bool()].tolist()
            require(
                prompt == strip_marks(ids)[: len(prompt)], f"The processor now gives a prompt other ids. {_RESTORE}"
            )
        return inputs

    def paths(self, ids: Sequence[int]) -> list[str]:
        """Return the files of a marked prompt's images."""
        return [str(self._file(name)[0]) for name in self._prompt_record(ids)["images"]]

    def _prompt_record(self, ids: Sequence[int]) -> dict[str, Any]:
        return self._read((image_key(ids) or 0).to_bytes(KEY_BYTES).hex())

    def _run_processor(self, records: Sequence[dict[str, Any]]) -> Any:
        images = [[decode_image(self._file(name)[1]) for name in record["images"]] for record in records]
        options = {"add_special_tokens": False, "padding": True, "padding_side": "left", "return_tensors": "pt"}
        return self.target.processor(text=[r["text"] for r in records], images=images, **self.options | options)

    def _file(self, name: str) -> tuple[Path, bytes]:
        paths = list(map(Path, self._read(name)["paths"]))
        for path in filter(Path.is_file, paths):
            content = path.read_bytes()
            if _name(content) == name:
                return path, content
        raise UserError(f"The image {paths[0]} has changed or gone since it was read. Put it back, or start a new run.")

    def _place(self, name: str, suffix: str = "json") -> Path:
        return self.folder / name[:2] / f"{name}.{suffix}"

    def _write(self, name: str, record: dict[str, Any]) -> None:
        write_json(self._place(name), {"format_version": FORMAT_VERSION} | record)

    def _read(self, name: str) -> dict[str, Any]:
        require(self._place(name).exists(), f"{self.folder} has no record of a prompt's images. {_RESTORE}")
        return read_json(self._place(name), FORMAT_VERSION)


def _name(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def decode_image(content: bytes) -> Image.Image:
    """Decode an image as engines do: upright, and in RGB on a white ground."""
    image = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGBA")
    return Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
