"""Remembers a draft's training prompts as short hashes, and keeps the test to conversations that it has not seen."""

import hashlib
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from safetensors import safe_open

from distill import Finding, Prompt, atomic
from distill.checksums import HASHES_FILE, find_damage
from distill.data import Conversation, Linker, Renderer, Turn, hash_words, plain_words, unseen_rows
from distill.drafters import LOOKUP, open_draft

Hashes = NDArray[np.uint64]


class Seen:
    """Says whether any of some drafts has trained on a prompt, or on a distinctive turn in it."""

    def __init__(self, drafts: Iterable[str], renderer: Renderer) -> None:
        self._renderer = renderer
        records = {draft: training_hashes(draft, renderer) for draft in drafts}
        self.unreadable = [draft for draft, hashes in records.items() if hashes is None]
        self._records = {draft: hashes for draft, hashes in records.items() if hashes is not None and len(hashes)}

    def __call__(self, conversation: Conversation) -> bool:
        return bool(self.find_drafts(conversation))

    def find_drafts(self, conversation: Conversation) -> list[str]:
        """Return the drafts that have seen the prompt."""
        if not self._records:
            return []
        turns, system = self._renderer.user_and_system_text(_as_conversation(conversation.prompt))
        own = np.array([*_whole_hashes(turns, system), *(hash_words(plain_words(turn)) for turn in turns)], np.uint64)
        return [
            draft
            for draft, hashes in self._records.items()
            if (hashes.take(hashes.searchsorted(own), mode="clip") == own).any()
        ]


class Unseen(NamedTuple):
    prompts: list[Conversation]
    trained_on: dict[str, int]  # For each draft, how many of those it has seen after all.
    findings: list[Finding]


def drop_seen_prompts(prompts: Sequence[Conversation], drafts: Sequence[str], renderer: Renderer) -> Unseen:
    """Leave out the conversations that any of the drafts has trained on. If too few remain, a finding blocks."""
    seen = Seen(drafts, renderer)
    seen_by = [seen.find_drafts(prompt) for prompt in prompts]
    groups = [place if each.group is None else each.group for place, each in enumerate(prompts)]
    kept = unseen_rows(groups, map(bool, seen_by))
    counts = {draft: sum(draft in seen_by[place] for place in kept) for draft in drafts}
    findings = [seen_prompts(len(prompts) - len(kept))] if len(kept) < len(prompts) else []
    for draft, count in counts.items():
        name = "the draft" if draft == drafts[0] else draft
        if count:
            fault = f"{count} of the {len(kept)} test prompts were in the training data of {name}"
            text = f"{fault}, so its figures are too high. Test it on other prompts."
            findings.append(Finding("trained_on_test", text, blocks=True))
        if draft in seen.unreadable:
            fault = f"The {HASHES_FILE} of {name} is damaged or private, so it may have trained on the test prompts."
            findings.append(Finding("training_unknown", f"{fault} Restore that file, or delete it.", blocks=True))
    return Unseen([prompts[place] for place in kept], counts, findings)


def hash_prompts(prompts: Iterable[Prompt], renderer: Renderer) -> Hashes:
    """Hash each prompt with its system text and without, and each distinctive turn of a user by its words alone.

    Words that the users say under several system texts, such as "Summarise it", do not identify a prompt alone.
    """
    linker = Linker()
    whole = set[tuple[int, int]]()
    for conversation in map(_as_conversation, prompts):
        said = renderer.user_and_system_text(conversation)
        turns, system = said
        linker.add(conversation, said)
        whole.add(_whole_hashes(turns, system))
    pairs = np.array(list(whole), np.uint64).reshape(-1, 2)
    alone, counts = np.unique(pairs[:, 0], return_counts=True)
    return np.unique(np.concatenate([alone[counts == 1], pairs[:, 1], linker.telling_hashes()]))


def _as_conversation(prompt: Prompt) -> Conversation:
    return Conversation(prompt, (Turn(prompt),))


def _whole_hashes(turns: Sequence[str], system: str) -> tuple[int, int]:
    """Return a hash of what the user said, and one of that with the system text."""
    said = "\0".join(" ".join(turn.split()) for turn in turns)
    return _hash_text(said), _hash_text(f"{system}\1{said}")


def _hash_text(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def write_hashes(folder: Path, hashes: Hashes) -> None:
    with atomic(folder / HASHES_FILE) as scratch, scratch.open("wb") as file:
        np.save(file, np.unique(hashes))


def training_hashes(draft: str, renderer: Renderer) -> Hashes | None:
    """Return the hashes of a draft's training prompts: its own record, or else those of its run's corpus, or none.

    Return None if it has a record that cannot be read, and no corpus.
    """
    if draft == LOOKUP:
        return np.zeros(0, np.uint64)
    pretrained = open_draft(draft)[0]
    path = pretrained.file(HASHES_FILE)
    if path and not find_damage(path):
        return np.load(path)
    hashes = hash_prompts(_corpus_prompts(pretrained.folder), renderer)
    return None if path and not len(hashes) else hashes


def _corpus_prompts(draft: Path) -> Iterator[Prompt]:
    """Yield the prompts in the corpus of the run whose best/ this is."""
    path = draft.parent / "corpus.safetensors"
    if draft.name == "best" and os.access(path, os.R_OK) and not find_damage(path, needs_checksum=True):
        with safe_open(path, "np") as file:
            tokens = file.get_tensor("tokens")
            bounds = file.get_tensor("bounds")
        for start, end in itertools.islice(itertools.pairwise(bounds), 0, None, 2):
            yield tuple(tokens[start:end].tolist())


def seen_prompts(count: int) -> Finding:
    return Finding(
        "seen_prompts", f"{count} prompts are left out of the test, since a draft in it has trained on them."
    )
