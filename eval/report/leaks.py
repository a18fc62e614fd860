"""Remembers a draft's training prompts as short hashes, and finds the test prompts that are among them."""

import hashlib
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from distill import Prompt, atomic, log
from distill.checksums import FORMAT_VERSION, find_damage
from distill.data import Conversation, Renderer, Turn
from distill.drafters import LOOKUP, open_draft

HASHES_FILE = "training_prompts.npy"  # Not safetensors, which an engine would load as weights.
Hashes = NDArray[np.uint64]


def hashes_of(prompts: Iterable[Prompt], renderer: Renderer) -> Hashes:
    """Hash each prompt with its system text, and also without, so that another date in that text hides no repeat.

    Words that the users say under several system texts, such as "Summarise it", do not identify a prompt alone.
    """
    pairs = np.unique(_pairs(prompts, renderer), axis=0)
    alone, counts = np.unique(pairs[:, 0], return_counts=True)
    return np.concatenate([alone[counts == 1], pairs[:, 1]])


def _pairs(prompts: Iterable[Prompt], renderer: Renderer) -> Hashes:
    """Return [prompts, 2]: a hash of what the user said, and one of that with the system text."""

    def of(prompt: Prompt) -> bytes:
        turns, system = renderer.said(Conversation(prompt, (Turn(prompt),)))
        said = "\0".join(" ".join(turn.split()) for turn in turns)
        return b"".join(hashlib.blake2b(text.encode(), digest_size=8).digest() for text in (said, f"{system}\1{said}"))

    return np.frombuffer(b"".join(map(of, prompts)), "<u8").reshape(-1, 2)


def read_hashes(path: Path) -> Hashes | None:
    """Read a file of hashes, or return None if it is damaged. They are stored in ascending order."""
    try:
        hashes = np.load(path)
    except (ValueError, EOFError, SyntaxError):
        return None
    return hashes if hashes.dtype == np.uint64 and hashes.ndim == 1 and (hashes[1:] > hashes[:-1]).all() else None


def write_hashes(folder: Path, hashes: Hashes) -> None:
    with atomic(folder / HASHES_FILE) as scratch, scratch.open("wb") as file:
        np.save(file, np.unique(hashes))


def trained_on(draft: str, renderer: Renderer) -> Hashes:
    """Return the hashes of a draft's training prompts: its own record, or else those of its run's corpus, or none."""
    source = None if draft == LOOKUP else open_draft(draft)[0]
    if source and (path := source.file(HASHES_FILE)):
        if (hashes := read_hashes(path)) is not None:
            return hashes
        log.warning("Warning: %s is damaged, so test prompts that the draft was trained on may go unnoticed.", path)
    return hashes_of(_corpus_prompts(source.folder) if source else (), renderer)


def count_leaks(draft: str, prompts: Iterable[Prompt], renderer: Renderer) -> int:
    return int(np.isin(_pairs(prompts, renderer), trained_on(draft, renderer)).any(1).sum())


def _corpus_prompts(draft: Path) -> Iterator[Prompt]:
    path = draft.parent / "corpus.safetensors"
    if draft.name == "best" and path.exists() and not find_damage(path, FORMAT_VERSION):
        with safe_open(path, "np") as file:
            tokens, bounds = file.get_tensor("tokens"), file.get_tensor("bounds")
        for start, end in itertools.islice(itertools.pairwise(bounds), 0, None, 2):
            yield tuple(tokens[start:end].tolist())
