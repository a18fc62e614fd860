"""Fetches the target's hidden states from running vLLM servers, which write them to files."""

import fcntl
import itertools
import math
import re
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from conf.schema import ServerConfig
from distill import Document, Prompt, UserError, require
from distill.engines.client import Client, Unusable
from distill.sampling import NO_PENALTIES

_FILE_SECONDS = 10  # How long a network file system may take to show a file.
_STATES = "hidden_states"
_IDS = "token_ids"
Segment = tuple[Prompt, int]


class States(NamedTuple):
    rows: Tensor  # [tokens, layers, hidden], before any final norm
    next_token: int | None  # The server's greedy choice after them.


def folder_name(layers: Sequence[int]) -> str:
    """Name a server's folder by its layers. vLLM does not say which it hands over, but each answer has its path."""
    return "-".join(["draftsmith", *map(str, layers)])


def segment_texts(document: Document) -> Iterator[Segment]:
    """Yield what a server has to read for each segment of a document, with the position at which the segment begins."""
    tokens = document.tokens
    row = 0
    for fork, length in document.segments:
        yield tokens[:fork] + tokens[row : row + length], fork
        row += length


class FeatureServers:
    """Sends token ids to the servers in turn. A file is deleted once read, so the disk holds one for each request."""

    def __init__(
        self,
        urls: Sequence[str],
        config: ServerConfig,
        *,
        folder: str | None,
        layers: Sequence[int],
        hidden: int,
        start: str,
    ) -> None:
        """`start` says how to start a server that hands over these layers."""
        self.urls = urls
        self.clients = [Client(url, config) for url in urls]
        self.are_layers_known = True
        self._models = [client.model() for client in self.clients]
        self._turns = itertools.count()
        self._folder = folder and Path(folder).expanduser()
        self._start = start
        self._shape = (len(layers), hidden)
        self._name = folder_name(layers)
        self._pool = ThreadPoolExecutor(config.concurrency * len(urls))
        self._ahead: dict[int, dict[Segment, Future[Tensor]]] = {}

    def close(self, *, waits: bool) -> None:
        """Drop the requests that have not been sent, and perhaps wait for the others."""
        self._pool.shutdown(wait=waits, cancel_futures=True)

    def require_room(self, tokens: int) -> None:
        """Refuse a server whose context is too short for the longest document, before training meets that."""
        for client in self.clients:
            room = max((model.get("max_model_len") or math.inf for model in client.models()), default=math.inf)
            fault = f"{client.root} takes {room} tokens, and the longest document needs {tokens + 1}."
            require(tokens < room, f"{fault} Raise its --max-model-len, or lower data.max_prompt_tokens.")

    def prefetch(self, step: int, documents: Sequence[Document]) -> None:
        """Ask for a step's states ahead of it. Only those of two steps are held."""
        segments = dict.fromkeys(segment for document in documents for segment in segment_texts(document))
        asked = {segment: self._pending(segment) or self._pool.submit(self._rows, segment) for segment in segments}
        self._ahead = {number: own for number, own in self._ahead.items() if number == step - 1} | {step: asked}

    def wait(self, step: int) -> str | None:
        """Wait for the states of a step that was prefetched. Return the error if there is one, and then ask no more."""
        try:
            for future in self._ahead.get(step, {}).values():
                future.result()
        except (UserError, OSError) as error:
            self.close(waits=False)
            return str(error)
        return None

    def rows(self, text: Prompt, start: int) -> Tensor:
        """Return the states of some tokens from position `start` on."""
        return future.result() if (future := self._pending((text, start))) else self._rows((text, start))

    def fetch(self, text: Prompt) -> States:
        """Ask the next server for the states of some tokens, and check that they are for exactly those."""
        turn = next(self._turns) % len(self.clients)
        body = {
            "model": self._models[turn],
            "prompt": text,
            "max_tokens": 1,
            "temperature": 0,
            "return_token_ids": True,
            **NO_PENALTIES,
        }

        def read(response: dict[str, Any]) -> States:
            tensors = self.take(response)
            if tensors[_IDS].tolist() != list(text):
                raise Unusable("other tokens", "The server's file holds the states of other tokens than were sent.")
            if len(rows := tensors[_STATES]) != len(text):
                fix = "Start it with --no-enable-prefix-caching."
                raise Unusable("missing rows", f"The server gave {len(rows)} rows for {len(text)} tokens. {fix}")
            fault = f"The server's states have the shape {list(rows.shape[1:])}, and {list(self._shape)} is needed."
            require(rows.shape[1:] == self._shape, f"{fault} {self._start}")
            if not rows.isfinite().all():
                raise Unusable("not finite", "The server's states are not finite.")
            chosen = (token for choice in response.get("choices") or () for token in choice.get("token_ids") or ())
            return States(rows, next(chosen, None))

        return self.clients[turn].request_checked("/v1/completions", body, read)

    def take(self, response: dict[str, Any]) -> dict[str, Tensor]:
        """Read the file that a response names, once the server has written it, and delete it."""
        named: Any = (response.get("kv_transfer_params") or {}).get("hidden_states_path")
        require(isinstance(named, str), f"The server hands over no hidden states. {self._start}")
        stated = re.search(r"draftsmith(-\d+)+", named)
        self.are_layers_known &= bool(stated)
        path = self._folder / Path(named).name if self._folder else Path(named)
        lock = path.with_name(f"{path.name}.lock")
        deadline = time.monotonic() + _FILE_SECONDS
        while not (lock.exists() or path.exists()) and time.monotonic() < deadline:
            time.sleep(0.01)
        fix = (
            "Put its shared_storage_path on a disk that this machine sees, and if under another path, set features.dir."
        )
        require(lock.exists() or path.exists(), f"The server has written {named}, and there is no {path} here. {fix}")
        with suppress(FileNotFoundError), lock.open("rb") as held:
            fcntl.flock(held, fcntl.LOCK_SH)  # The response can precede the write.
        try:
            tensors = load(path.read_bytes())
        except (SafetensorError, FileNotFoundError):
            tensors = {}
        if tensors.keys() != {_STATES, _IDS}:  # Then it is not ours to delete.
            raise Unusable("malformed", f"{path} holds no hidden states. Is the server's disk full?")
        try:
            path.unlink()
            lock.unlink(missing_ok=True)
        except OSError as error:
            raise UserError(f"Cannot delete {path} ({error.strerror}). Run the server as the job's own user.") from None
        fault = f"The server's folder is {stated and stated[0]}, so it has other layers than the draft reads."
        require(not stated or stated[0] == self._name, f"{fault} {self._start}")
        return tensors

    def _rows(self, segment: Segment) -> Tensor:
        rows = self.fetch(segment[0]).rows
        return rows[segment[1] :].clone() if segment[1] else rows

    def _pending(self, segment: Segment) -> Future[Tensor] | None:
        return next((own[segment] for own in self._ahead.values() if segment in own), None)
