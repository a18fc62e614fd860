"""What a run trains and is tested on, kept in its folder, so that a restart tokenises nothing and needs no cache."""

import logging
from array import array
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import safe_open

from conf import ranks
from conf.runs import run_folder, settings_of
from conf.schema import Config
from conf.sources import SELF, sources_of
from distill.batch import Document
from distill.data.conversation import Chat, Conversation, Turn
from distill.data.readers import files_of
from distill.data.spool import Lazy
from distill.drafters.base import Corpus
from distill.errors import UserError
from distill.files import digest, file_digest, read_json, write_json
from distill.pretrained import Pretrained
from eval.inputs import Data, Splits, renderer_of
from train.sealed import damage, seal

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
PROMPTS, CORPUS = "prompts.json", "corpus.safetensors"


def inputs_key(config: Config, target: Pretrained) -> str:
    """Of all that reading the prompts depends on. Files count by their bytes, and hub data sets by their names."""
    sections = [name for name in ("data", "eval") if getattr(config, name).path]
    sources = [source for name in sections for source in sources_of(getattr(config, name), name)]
    paths = [path for source in sources if source.path != SELF for path in files_of(source) or ()]
    renderer = renderer_of(config, target)
    limits = config.eval.limit, config.data.max_bad_share, renderer.max_tokens
    files = [(str(path), file_digest(path)) for path in paths]
    return digest([settings_of(config), limits, renderer.key, target.tokenizer_key, files])


def keep_data(folder: Path, data: Data, inputs: str) -> None:
    """All but the training prompts, whose place the corpus takes."""
    held = {name: list(map(asdict, getattr(data.splits, name))) for name in ("selection", "test")}
    kept = {"inputs": inputs, "key": data.key, "summary": data.summary} | held
    with suppress(TypeError, ValueError):  # A row may hold what JSON cannot, such as a date. It is then read again.
        write_json(folder / PROMPTS, {"format_version": FORMAT_VERSION, "checksum": digest(kept), "kept": kept})


def kept_data(config: Config, inputs: str) -> Data | None:
    with suppress(UserError):
        record = read_json(run_folder(config) / PROMPTS, FORMAT_VERSION)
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
    """Memory-mapped, so the ranks of a node share one copy."""

    def __init__(self, path: Path) -> None:
        with safe_open(path, "pt") as file:
            self._tokens, self._bounds = (file.get_tensor(name).numpy() for name in ("tokens", "bounds"))
            self.key = file.metadata()["corpus"]

    def __len__(self) -> int:
        return len(self._bounds) // 2

    def _get(self, index: int) -> Document:
        start, middle, end = self._bounds[2 * index : 2 * index + 3]
        return Document(tuple(self._tokens[start:middle].tolist()), tuple(self._tokens[middle:end].tolist()))


def keep_corpus(folder: Path, corpus: Corpus) -> None:
    tokens, bounds = array("i"), array("q", [0])
    for part in _parts(corpus.documents):
        tokens.extend(part)
        bounds.append(len(tokens))
    tensors = {"tokens": torch.from_numpy(np.asarray(tokens)), "bounds": torch.from_numpy(np.asarray(bounds))}
    seal(folder / CORPUS, tensors, {"corpus": corpus.key}, FORMAT_VERSION)


def _parts(documents: Iterable[Document]) -> Iterator[tuple[int, ...]]:
    return (part for document in documents for part in (document.prompt, document.reply))


def kept_documents(folder: Path) -> KeptDocuments | None:
    def is_whole() -> bool:
        reason = path.exists() and damage(path, FORMAT_VERSION)
        if reason:
            log.warning("Warning: %s is damaged (%s). It is made again from the reply cache.", path, reason)
        return reason is None

    path = folder / CORPUS
    return KeptDocuments(path) if ranks.on_main(is_whole) else None
