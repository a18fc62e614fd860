"""Makes prompts without data: those that the target writes itself, and drawings with a request about each."""

import json
import random
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image, ImageDraw

from distill import Sampling, UserError, atomic, digest, log, loops, read_json, require, write_json, write_text
from distill.data.template.renderer import Renderer
from distill.data.values import BadRow
from distill.files import FORMAT_VERSION
from distill.progress import progress
from distill.targets import ReplyWriter, Target

NEEDS_TEMPLATE = "data=self needs a chat template, and the target has none. Set data.path."

_SAMPLING = Sampling(1.0, top_p=0.98)
_MAX_TOKENS = 128
_MIN_CHARACTERS = 12
_ATTEMPTS = 8  # Per prompt wanted, before giving up.
_BLOCK = 1024  # The most attempts that an interruption loses.
_SHINGLE = 4
_MAX_OVERLAP = 0.7

_PICTURE_SIZE = 256
_COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "black", "pink", "brown")
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}
# Model-written.
_REQUESTS = (
    "Can you describe this image?",
    "Write a detailed caption for this picture.",
    "Explain in detail what you see.",
    "Describe the shapes in this picture, their colors and their positions.",
)


class SelfPrompts:
    """Has a chat model write what a user might ask, given only the opening of a user turn (Magpie)."""

    def __init__(self, root: Path, renderer: Renderer, weights: str, count: int, seed: int) -> None:
        require(renderer.template.jinja, NEEDS_TEMPLATE)
        self.renderer = renderer
        self.count = count
        self.seed = seed
        try:
            before, after = renderer.template.text_around_user()
        except BadRow as reason:
            raise UserError(f"data=self needs a lone user turn, and {reason}. Set data.path.") from None
        self.prefix = tuple(renderer.tokenizer.encode(before, add_special_tokens=False))
        self.ending = after.strip()
        require(self.prefix, "The chat template puts nothing before a user's text, so data=self has no opening.")
        # Not every template ends a user's turn with a stop token.
        self.special = {i: str(token) for i, token in renderer.tokenizer.added_tokens_decoder.items() if token.special}
        self.ends = renderer.stop_tokens | {i for i, token in self.special.items() if self.ending.startswith(token)}
        self.folder = root / f"prompts-v{FORMAT_VERSION}" / digest([weights, self.prefix, count, seed])
        self.path = self.folder / "prompts.jsonl"

    def write(self, load_target: Callable[[], Target]) -> None:
        target = load_target()
        kept = list[str]()
        seen = set[tuple[str, ...]]()
        attempts = 0
        with progress("Writing prompts", total=self.count) as bar:
            while len(kept) < self.count and attempts < _ATTEMPTS * self.count:
                size = min(_BLOCK, max(32, (self.count - len(kept)) * 5 // 4))
                for text in self._texts(self._block(target, attempts, size)):
                    if len(kept) < self.count and _is_new(text, seen):
                        kept.append(text)
                        bar.update()
                attempts += size
        fault = f"Only {len(kept)} of the target's {attempts} attempts gave a finished, new prompt."
        require(len(kept) >= max(3, self.count // 4), f"{fault} Set data.path.")
        log.info("The target wrote %d usable prompts in %d attempts: %s", len(kept), attempts, self.path)
        write_text(self.path, "".join(json.dumps({"prompt": text}) + "\n" for text in kept))

    def _block(self, target: Target, first: int, size: int) -> list[list[int]]:
        """Return a block of attempts, which is written once and then read from its file."""
        path = self.folder / f"attempts-{first}.json"
        if not target.broadcast(path.exists()):
            tokens = min(_MAX_TOKENS, self.renderer.max_tokens - len(self.prefix))
            seed = int(digest([self.seed, first])[:15], 16)
            writer = ReplyWriter(target, _SAMPLING, tokens, seed=seed, stops=self.ends)
            written = progress("Attempts", writer.write([self.prefix] * size), total=size, leave=False)
            # Sort by hash, since the order of finishing would favour short prompts.
            write_json(path, {"ids": sorted((document.reply for document, _ in written), key=digest)})
        return read_json(path)["ids"]

    def _texts(self, attempts: list[list[int]]) -> Iterator[str]:
        """Yield the text of each attempt that the model ended itself, and that is plain text."""
        for *ids, last in attempts:
            text = self.renderer.tokenizer.decode(ids)
            end = text.find(self.ending) if self.ending else -1
            text = (text if end < 0 else text[:end]).strip()
            clean = not any(token in text for token in (*self.special.values(), "\ufffd")) and not loops(ids)
            if (last in self.ends or end >= 0) and clean and len(text) >= _MIN_CHARACTERS:
                yield text


def _is_new(text: str, seen: set[tuple[str, ...]]) -> bool:
    """Return whether enough of a text's word n-grams are in no earlier prompt, and if so add them to `seen`."""
    words = re.findall(r"\w+", text.casefold())
    shingles = {tuple(words[start : start + _SHINGLE]) for start in range(max(1, len(words) - _SHINGLE + 1))}
    new = bool(words) and len(shingles & seen) <= _MAX_OVERLAP * len(shingles)
    if new:
        seen |= shingles
    return new


def write_drawings(root: Path, split: str, count: int) -> Path:
    """Return a file of `count` simple pictures with requests, to try a vision-language target without a download.

    They are drawn if need be. Each split has pictures of its own.
    """
    folder = root / "drawings-v1" / f"{split}-{count}"
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            rng = random.Random(split)
            rows = []
            for number in range(count):
                _draw_picture(rng).save(scratch / f"{number}.png")
                rows.append(json.dumps({"image": f"{number}.png", "prompt": rng.choice(_REQUESTS)}) + "\n")
            (scratch / "rows.jsonl").write_text("".join(rows))
    return folder / "rows.jsonl"


def _draw_picture(rng: random.Random) -> Image.Image:
    """Draw two or three shapes of different colours, each in a quarter of its own."""
    image = Image.new("RGB", (_PICTURE_SIZE, _PICTURE_SIZE), "white")
    count = rng.randint(2, 3)
    draw = ImageDraw.Draw(image)
    for quarter, colour in zip(rng.sample(range(4), count), rng.sample(_COLOURS, count), strict=True):
        x, y = (_PICTURE_SIZE * (half + 0.5) / 2 + rng.randint(-10, 10) for half in divmod(quarter, 2))
        radius = rng.randint(30, 52)
        shape = rng.choice(["circle", *_CORNERS])
        if shape == "circle":
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
        else:
            draw.regular_polygon((x, y, radius), _CORNERS[shape], fill=colour)
    return image
