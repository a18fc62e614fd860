"""Talks to an inference server over HTTP."""

import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from multiprocessing import TimeoutError as StillWaiting
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol, TypeVar

import urllib3

from distill import UserError, first_line, require

T = TypeVar("T")
R = TypeVar("R")

_PASSING = (408, 409, 425, 429, 500, 502, 503, 504, 529)
_BACKOFF = 1.0  # Seconds, doubled with each retry.


class ServerSettings(Protocol):
    """Lists the keys of the `server` section that a client uses."""

    model: str | None
    key_variable: str
    timeout: float
    retries: int


class Refused(UserError):
    """The server will not serve this request, though it may serve others."""


class _Retry(urllib3.Retry):
    def parse_retry_after(self, retry_after: str) -> float:
        """Parse Retry-After, allowing the non-standard fractions that servers send. Return 0 if it is unreadable."""
        with suppress(urllib3.exceptions.InvalidHeader):
            return super().parse_retry_after(retry_after)
        return float(retry_after) if re.fullmatch(r"\d{1,4}\.\d+", retry_after.strip()) else 0.0


class Client:
    """Sends requests to one server, with retries. The API key is read from the environment and never shown."""

    def __init__(self, url: str, config: ServerSettings) -> None:
        self.root, self.config = url.rstrip("/").removesuffix("/v1"), config
        self._key = os.environ.get(config.key_variable, "").strip()
        is_plain = self._key.isascii() and self._key.isprintable()
        require(is_plain, f"${config.key_variable} holds characters that no key has.")
        backoff: dict[str, Any] = {"backoff_factor": _BACKOFF, "backoff_jitter": _BACKOFF}
        retries = _Retry(
            config.retries, allowed_methods=None, status_forcelist=_PASSING, raise_on_status=False, **backoff
        )
        timeout = urllib3.Timeout(connect=min(10, config.timeout), read=config.timeout)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=1024, retries=retries, timeout=timeout)

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        url = self.root + path
        try:  # A redirect would send the prompts somewhere that the user did not name.
            response = self._pool.request("GET" if body is None else "POST", url, json=body, redirect=False)
        except urllib3.exceptions.HTTPError as error:
            cause = self._hidden(first_line(getattr(error, "reason", None) or error))
            fix = "Is the server up? For a slow one, raise server.timeout."
            raise UserError(f"{url} does not answer ({cause}). {fix}") from None
        text = response.data.decode(errors="replace")
        if response.status == 200:
            return text
        fix = f" Put its key in ${self.config.key_variable}." if response.status in (401, 403) else ""
        kind = Refused if response.status in (400, 413, 422) else UserError
        raise kind(f"{url} answered {response.status}: {self._hidden(' '.join(text.split()))[:300]!r}.{fix}")

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        try:
            value = json.loads(self.text(path, body))
        except ValueError:
            value = None
        require(isinstance(value, dict), f"{self.root}{path} did not answer with a JSON object. Check the URL.")
        return value

    def models(self) -> list[dict[str, Any]]:
        listed = self.json("/v1/models").get("data")
        return [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []

    def model(self) -> str:
        """Return the name of the configured model, or else of the only one that the server offers."""
        if self.config.model:
            return self.config.model
        names = [str(model.get("id")) for model in self.models()]
        require(len(names) == 1, f"{self.root} serves {', '.join(names[:8]) or 'no named model'}. Set server.model.")
        return names[0]

    def _hidden(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text


def concurrently(
    call: Callable[[T], R], items: Sequence[T], count: int, while_waiting: Callable[[], None] = lambda: None
) -> Iterator[R]:
    """Run `count` calls at once, yielding results as they come. Unlike an executor's, the threads never delay exit."""
    with ThreadPool(count) as pool:
        results, left = pool.imap_unordered(call, items), len(items)
        while left:
            try:
                result = results.next(timeout=1)
            except StillWaiting:
                while_waiting()
                continue
            left -= 1
            yield result
