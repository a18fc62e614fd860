"""Remembers a draft's training prompts as short hashes, and finds the test prompts that are among them."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from distill import Prompt, UserError, atomic
from distill.checksums import FORMAT_VERSION, find_damage
from distill.data import Conversation, Renderer, Turn
from distill.drafters import LOOKUP, open_draft

HASHES_FILE = "training_prompts.npy"  # Not safetensors, which an engine would load as weights.
Hashes = NDArray[np.uint64]


def hashes_of(prompts: Iterable[Prompt], renderer: Renderer) -> Hashes:
    """Hash what the user said in each prompt, so that another system text or date hides no repeat."""

    def of(prompt: Prompt) -> bytes:
        turns = renderer.said(Conversation(prompt, (Turn(prompt),)))[0]
        return hashlib.blake2b("\0".join(" ".join(turn.split()) for turn in turns).encode(), digest_size=8).digest()

    return np.frombuffer(b"".join(map(of, prompts)), "<u8")


def write_hashes(folder: Path, hashes: Hashes) -> None:
    with atomic(folder / HASHES_FILE) as scratch, scratch.open("wb") as file:
        np.save(file, np.unique(hashes))


def trained_on(draft: str, renderer: Renderer) -> Hashes:
    """Return the hashes of a draft's training prompts: its own record, or else those of its run's corpus, or none."""
    source = None if draft == LOOKUP else open_draft(draft)[0]
    if source and (path := source.file(HASHES_FILE)):
        try:
            return np.load(path)
        except (ValueError, EOFError):
            raise UserError(f"{path} is damaged. Copy it again, or delete it.") from None
    return hashes_of(_corpus_prompts(source.folder) if source else (), renderer)


def count_leaks(draft: str, prompts: Iterable[Prompt], renderer: Renderer) -> int:
    return int(np.isin(hashes_of(prompts, renderer), trained_on(draft, renderer)).sum())


def _corpus_prompts(draft: Path) -> Iterator[Prompt]:
    path = draft.parent / "corpus.safetensors"
    if draft.name == "best" and path.exists() and not find_damage(path, FORMAT_VERSION):
        with safe_open(path, "np") as file:
            tokens, bounds = file.get_tensor("tokens"), file.get_tensor("bounds")
        for start, end in itertools.islice(itertools.pairwise(bounds), 0, None, 2):
            yield tuple(tokens[start:end].tolist())
