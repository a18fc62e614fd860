"""Keeps a run's corpus and held-out prompts in its folder, so that a restart tokenises nothing and needs no cache."""

from array import array
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from distill import Document, UserError, digest, image_key, log, read_json, unmarked, write_json
from distill.batch import marked
from distill.checksums import find_damage, save_with_checksum
from distill.data import Chat, Conversation, Data, Splits, Turn
from distill.data.spool import Lazy
from distill.drafters import Corpus
from distill.images import KEY_BYTES

FORMAT_VERSION = 1
PROMPTS, CORPUS = "prompts.json", "corpus.safetensors"


def keep_data(folder: Path, data: Data, inputs: str) -> None:
    """Write the selection and test prompts to prompts.json. The stored corpus stands in for the training prompts."""
    held = {name: list(map(asdict, getattr(data.splits, name))) for name in ("selection", "test")}
    kept = {"inputs": inputs, "key": data.key, "summary": data.summary} | held
    with suppress(TypeError, ValueError):  # A row may hold what JSON cannot, such as a date. It is then read again.
        write_json(folder / PROMPTS, {"format_version": FORMAT_VERSION, "checksum": digest(kept), "kept": kept})


def load_data(folder: Path, inputs: str) -> Data | None:
    """Return the stored selection and test prompts, if they are whole and were read from these same inputs."""
    with suppress(UserError):
        record = read_json(folder / PROMPTS, FORMAT_VERSION)
        kept = record.get("kept", {})
        if record.get("checksum") == digest(kept) and kept["inputs"] == inputs:
            selection, test = (list(map(_conversation, kept[name])) for name in ("selection", "test"))
            return Data(Splits((), selection, test), kept["summary"], kept["key"])
    return None


def _conversation(fields: dict[str, Any]) -> Conversation:
    stored = fields["content"]
    content: Chat | tuple[Turn, ...]
    if isinstance(stored, dict):
        content = replace(Chat(**stored), pending=tuple(stored["pending"]))
    else:
        content = tuple(Turn(tuple(prompt), reply if reply is None else tuple(reply)) for prompt, reply, _ in stored)
    return replace(Conversation(**fields), prompt=tuple(fields["prompt"]), content=content)


class KeptDocuments(Lazy[Document]):
    """Reads a run's stored documents from a memory-mapped file, so that the ranks of a node share one copy."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self._tokens, self._bounds = (file.get_tensor(name).numpy() for name in ("tokens", "bounds"))
            self.key, names = file.metadata()["corpus"], file.keys()
            self._keys = file.get_tensor("image_keys").numpy() if "image_keys" in names else None

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def _get(self, index: int) -> Document:
        start, middle, end = self._bounds[2 * index : 2 * index + 3]
        prompt = self._tokens[start:middle].tolist()
        if self._keys is not None:
            prompt = [token if token >= 0 else marked(~token, int.from_bytes(self._keys[index])) for token in prompt]
        return Document(tuple(prompt), tuple(self._tokens[middle:end].tolist()))


def keep_corpus(folder: Path, corpus: Corpus) -> None:
    """Store the documents. The mark of a prompt with images is too long for an id, so its key is kept apart."""
    tokens, bounds, keys = array("i"), array("q", [0]), bytearray()
    for document in corpus.documents:
        prompt, key = document.prompt, image_key(document.prompt)
        if key is not None:
            prompt = tuple(token if token >= 0 else ~unmarked([token])[0] for token in prompt)
        keys += (key or 0).to_bytes(KEY_BYTES)
        for part in (prompt, document.reply):
            tokens.extend(part)
            bounds.append(len(tokens))
    tensors = {"tokens": torch.from_numpy(np.asarray(tokens)), "bounds": torch.from_numpy(np.asarray(bounds))}
    if any(keys):
        tensors["image_keys"] = torch.frombuffer(keys, dtype=torch.uint8).view(-1, KEY_BYTES)
    save_with_checksum(folder / CORPUS, tensors, {"corpus": corpus.key}, FORMAT_VERSION)


def stored_corpus(folder: Path) -> Path | None:
    """Return the path of the run's stored documents, unless they are missing or damaged."""
    path = folder / CORPUS
    if reason := path.exists() and find_damage(path, FORMAT_VERSION):
        log.warning("Warning: %s is damaged (%s). It is made again from the reply cache.", path, reason)
    return path if reason is None else None
