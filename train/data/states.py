"""Fetches the target's hidden states from running vLLM servers, which write them to files."""

import fcntl
import itertools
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

_FILE_SECONDS = 10  # How long a network file system may take to show a file.
_STATES, _IDS = "hidden_states", "token_ids"


class States(NamedTuple):
    rows: Tensor  # [tokens, layers, hidden], before any final norm
    next_token: int | None  # The server's greedy choice after them.


def texts_of(document: Document) -> Iterator[tuple[Prompt, int]]:
    """Yield what a server has to read for each segment of a document, with the position at which the segment begins."""
    tokens, row = document.tokens, 0
    for fork, length in document.segments:
        yield tokens[:fork] + tokens[row : row + length], fork
        row += length


class StateServers:
    """Sends token ids to the servers in turn. A file is deleted once read, so the disk holds one for each request."""

    def __init__(
        self, urls: Sequence[str], config: ServerConfig, folder: str | None, shape: tuple[int, int], start: str
    ) -> None:
        """`shape` is that of a token's states, and `start` says how to start a server that gives those."""
        self.clients = [Client(url, config) for url in urls]
        self._models, self._turns = [client.model() for client in self.clients], itertools.count()
        self._folder, self._shape, self._start = folder and Path(folder).expanduser(), shape, start
        self._pool = ThreadPoolExecutor(config.concurrency * len(urls))
        self._ahead: dict[int, dict[Prompt, Future[States]]] = {}

    def expect(self, step: int, documents: Sequence[Document]) -> None:
        """Ask for a step's states ahead of it. Only those of two steps are held."""
        texts = dict.fromkeys(text for document in documents for text, _ in texts_of(document))
        asked = {text: self._asked(text) or self._pool.submit(self.fetch, text) for text in texts}
        self._ahead = {number: own for number, own in self._ahead.items() if number == step - 1} | {step: asked}

    def wait(self, step: int) -> str | None:
        """Wait for the states of a step that was expected. Return the error if there is one, and then ask no more."""
        try:
            for future in self._ahead.get(step, {}).values():
                future.result()
        except UserError as error:
            self._pool.shutdown(wait=False, cancel_futures=True)
            return str(error)
        return None

    def states(self, text: Prompt) -> States:
        return future.result() if (future := self._asked(text)) else self.fetch(text)

    def fetch(self, text: Prompt) -> States:
        """Ask the next server for the states of some tokens, and check that they are for exactly those."""
        turn = next(self._turns) % len(self.clients)
        body = {
            "model": self._models[turn],
            "prompt": text,
            "max_tokens": 1,
            "temperature": 0,
            "return_token_ids": True,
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

        return self.clients[turn].checked("/v1/completions", body, read)

    def take(self, response: dict[str, Any]) -> dict[str, Tensor]:
        """Read the file that a response names, once the server has written it, and delete it."""
        named: Any = (response.get("kv_transfer_params") or {}).get("hidden_states_path")
        require(isinstance(named, str), f"The server hands over no hidden states. {self._start}")
        path = self._folder / Path(named).name if self._folder else Path(named)
        lock, deadline = path.with_name(f"{path.name}.lock"), time.monotonic() + _FILE_SECONDS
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
        path.unlink()
        lock.unlink(missing_ok=True)
        return tensors

    def _asked(self, text: Prompt) -> Future[States] | None:
        return next((own[text] for own in self._ahead.values() if text in own), None)
