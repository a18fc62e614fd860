"""Draws simple pictures with a request about each, to try a vision-language target without downloading data."""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

from distill import atomic

_SIZE = 256
_COLOURS = ("red", "green", "blue", "yellow", "orange", "purple", "black", "pink", "brown")
_CORNERS = {"triangle": 3, "square": 4, "hexagon": 6}
# Model-written.
_REQUESTS = (
    "Can you describe this image?",
    "Write a detailed caption for this picture.",
    "Explain in detail what you see.",
    "Describe the shapes in this picture, their colors and their positions.",
)


def write_drawings(root: Path, split: str, count: int) -> Path:
    """Return the file of `count` rows for a split, drawing them if need be. Each split has pictures of its own."""
    folder = root / "drawings-v1" / f"{split}-{count}"
    if not folder.exists():
        with atomic(folder) as scratch:
            scratch.mkdir()
            rng = random.Random(split)
            rows = []
            for number in range(count):
                _picture(rng).save(scratch / f"{number}.png")
                rows.append(json.dumps({"image": f"{number}.png", "prompt": rng.choice(_REQUESTS)}) + "\n")
            (scratch / "rows.jsonl").write_text("".join(rows))
    return folder / "rows.jsonl"


def _picture(rng: random.Random) -> Image.Image:
    """Draw two or three shapes of different colours, each in a quarter of its own."""
    image = Image.new("RGB", (_SIZE, _SIZE), "white")
    count = rng.randint(2, 3)
    draw = ImageDraw.Draw(image)
    for quarter, colour in zip(rng.sample(range(4), count), rng.sample(_COLOURS, count), strict=True):
        x, y = (_SIZE * (half + 0.5) / 2 + rng.randint(-10, 10) for half in divmod(quarter, 2))
        radius = rng.randint(30, 52)
        shape = rng.choice(["circle", *_CORNERS])
        if shape == "circle":
            draw.ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
        else:
            draw.regular_polygon((x, y, radius), _CORNERS[shape], fill=colour)
    return image
