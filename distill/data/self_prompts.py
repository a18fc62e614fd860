"""Writes prompts without data: given the opening of a user turn, a chat model writes what a user might ask (Magpie)."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from distill import Sampling, UserError, digest, log, loops, read_json, require, write_json, write_text
from distill.data.render import Renderer
from distill.data.rows import BadRow
from distill.progress import progress
from distill.targets import ReplyWriter, Target

FORMAT_VERSION = 1
NEEDS_TEMPLATE = "data=self needs a chat template, and the target has none. Set data.path."

_SAMPLING = Sampling(1.0, top_p=0.98)
_MAX_TOKENS = 128
_MIN_CHARACTERS = 12
_ATTEMPTS = 8  # Per prompt wanted, before giving up.
_BLOCK = 1024  # The most attempts that an interruption loses.
_SHINGLE = 4
_MAX_OVERLAP = 0.7


class SelfPrompts:
    def __init__(self, root: Path, renderer: Renderer, weights: str, count: int, seed: int) -> None:
        require(renderer.template.jinja, NEEDS_TEMPLATE)
        self.renderer = renderer
        self.count = count
        self.seed = seed
        try:
            before, after = renderer.template.around_user()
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
        path = self.folder / f"attempts-{first}.json"
        if not target.broadcast(path.exists()):
            tokens = min(_MAX_TOKENS, self.renderer.max_tokens - len(self.prefix))
            writer = ReplyWriter(target, _SAMPLING, tokens, int(digest([self.seed, first])[:15], 16), stops=self.ends)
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
