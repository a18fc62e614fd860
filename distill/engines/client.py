"""Talks to an inference server over HTTP.

Retries are our own loop, since they must also cover an unusable answer with status 200, and bound a request's time.
"""

import json
import math
import os
import random
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import suppress
from multiprocessing import TimeoutError as StillWaiting
from multiprocessing.pool import ThreadPool
from typing import Any, Protocol, TypeVar

import urllib3

from distill import UserError, first_line, log, require

T = TypeVar("T")
R = TypeVar("R")

_PASSING = (408, 409, 425, 429, 500, 502, 503, 504, 529)
BACKOFF = 1.0  # Seconds, doubled with each retry.
LONGEST_PAUSE = 60.0  # Seconds between two tries, whatever Retry-After says.
QUIET_SECONDS = 30.0  # A wait that is longer is shown, and each cause of a retry at most this often.
_MAX_BYTES = 1 << 26
_NAME_THE_KEY = " Put its key in an environment variable, and name that variable in server.key_variable."


class ServerSettings(Protocol):
    """Lists the keys of the `server` section that a client uses."""

    model: str | None
    key_variable: str | None
    timeout: float
    retries: int


class Refused(UserError):
    """The server will not serve this request, though it may serve others."""


class Unusable(UserError):
    """The server reports success, and its answer cannot be used. `kind` is the cause under which it is counted."""

    def __init__(self, kind: str, message: str = "") -> None:
        super().__init__(message or kind)
        self.kind = kind


class _Passing(UserError):
    """The server is down or busy, which may pass."""

    def __init__(self, kind: str, message: str = "", retry_after: float = 0.0) -> None:
        super().__init__(message or kind)
        self.kind = kind
        self.retry_after = retry_after


class Client:
    """Sends requests to one server, with retries. The API key is read from the environment and never shown."""

    def __init__(self, url: str, config: ServerSettings) -> None:
        self.root = url.rstrip("/").removesuffix("/v1")
        self.config = config
        variable = config.key_variable or _default_key_variable(url)
        self._key = os.environ.get(variable, "").strip() if variable else ""
        require(self._key.isascii() and self._key.isprintable(), f"${variable} holds characters that no key has.")
        self._key_fix = f" Put its key in ${variable}." if variable else _NAME_THE_KEY
        timeout = urllib3.Timeout(connect=min(10, config.timeout), read=config.timeout)
        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        self._pool = urllib3.PoolManager(headers=headers, maxsize=1024, retries=False, timeout=timeout)
        self.retried = Counter[str]()  # By cause.
        self._lock = threading.Lock()
        self._shown = dict[str, float]()
        self._model = config.model

    def text(self, path: str, body: dict[str, Any] | None = None) -> str:
        return self._retry(lambda: self._request_in_time(path, body, _MAX_BYTES))

    def json(self, path: str, body: dict[str, Any] | None = None) -> dict[str, Any]:
        return self.request_checked(path, body, lambda value: value)

    def request_checked(
        self, path: str, body: dict[str, Any] | None, read: Callable[[dict[str, Any]], R], max_bytes: int = _MAX_BYTES
    ) -> R:
        """Return what `read` makes of the JSON answer. The request is tried again if `read` raises `Unusable`."""

        def attempt() -> R:
            try:
                value = json.loads(self._request_in_time(path, body, max_bytes))
            except (ValueError, RecursionError):
                value = None
            if not isinstance(value, dict):
                raise Unusable("malformed", f"{self.root}{path} did not answer with a JSON object. Check the URL.")
            return read(value)

        return self._retry(attempt)

    def quote(self, text: str) -> str:
        """Return the start of a server's text for a message, without the key."""
        return repr(self._hide_key(" ".join(text.split()))[:300])

    def _retry(self, attempt: Callable[[], R]) -> R:
        for number in range(self.config.retries):
            try:
                return attempt()
            except (_Passing, Unusable) as fault:
                pause = BACKOFF * (2 ** min(number, 10) + random.random())
                if isinstance(fault, Unusable):
                    pause /= 16  # A server that answers at once is not overloaded.
                elif fault.retry_after:
                    pause = fault.retry_after
                pause = min(LONGEST_PAUSE, pause)
                with self._lock:
                    self.retried[fault.kind] += 1
                self._show(fault.kind, f"Retrying in {pause:.1f} s ({number + 1} of {self.config.retries}): {fault}")
                time.sleep(pause)
        return attempt()

    def _request_in_time(self, path: str, body: dict[str, Any] | None, max_bytes: int) -> str:
        """Make one request. It runs in a thread, since a socket's time-out restarts with each byte that drips in."""
        url = self.root + path
        began = time.monotonic()
        answer = Future[str]()
        deadline = began + self.config.timeout

        def work() -> None:
            try:
                answer.set_result(self._request(url, body, max_bytes=max_bytes, deadline=deadline))
            except Exception as error:  # The waiting thread raises it.
                answer.set_exception(error)

        threading.Thread(target=work, daemon=True).start()
        while not wait([answer], min(QUIET_SECONDS, deadline - time.monotonic())).done:
            if time.monotonic() >= deadline:
                raise self._no_answer(url, f"no whole answer in {self.config.timeout:g} s")
            waited = f"{time.monotonic() - began:.0f} s of the {self.config.timeout:g} that server.timeout allows"
            self._show("waiting", f"Waiting for {url}: {waited}.")
        return answer.result()

    def _request(self, url: str, body: dict[str, Any] | None, max_bytes: int, deadline: float) -> str:
        method = "GET" if body is None else "POST"
        data = bytearray()
        try:  # A redirect would send the prompts somewhere that the user did not name.
            response = self._pool.request(method, url, json=body, redirect=False, preload_content=False)
            while chunk := response.read1(1 << 16):
                data += chunk
                if len(data) > max_bytes or time.monotonic() > deadline:
                    response.close()
                    too_long = Unusable("too long", f"{url} sent more than {max_bytes:,} bytes.")
                    raise too_long if len(data) > max_bytes else self._no_answer(url, "its answer is too slow")
        except urllib3.exceptions.HTTPError as error:
            raise self._no_answer(url, self._hide_key(first_line(error))) from None
        text = data.decode(errors="replace")
        status = response.status
        if status == 200:
            return text
        fix = self._key_fix if status in (401, 403) else ""
        message = f"{url} answered {status}: {self.quote(text)}.{fix}"
        if status in _PASSING:
            raise _Passing(f"status {status}", message, _parse_retry_after(response.headers.get("Retry-After", "")))
        raise (Refused if status in (400, 413, 422) else UserError)(message)

    def _no_answer(self, url: str, cause: str) -> _Passing:
        fix = "Is the server up? For a slow one, raise server.timeout."
        return _Passing("no answer", f"{url} does not answer ({cause}). {fix}")

    def _show(self, kind: str, message: str) -> None:
        with self._lock:
            if time.monotonic() - self._shown.get(kind, -math.inf) >= QUIET_SECONDS:
                self._shown[kind] = time.monotonic()
                log.warning("%s", message)

    def models(self) -> list[dict[str, Any]]:
        listed = self.json("/v1/models").get("data")
        return [model for model in listed if isinstance(model, dict)] if isinstance(listed, list) else []

    def model(self) -> str:
        """Return the name of the configured model, or else of the only one that the server offers."""
        if not self._model:
            names = [str(model.get("id")) for model in self.models() if not model.get("parent")]  # Adapters have one.
            served = ", ".join(names[:8]) or "no named model"
            require(len(names) == 1, f"{self.root} serves {served}. Set server.model.")
            self._model = names[0]
        return self._model

    def _hide_key(self, text: str) -> str:
        return text.replace(self._key, "<key>") if self._key else text


def _default_key_variable(url: str) -> str | None:
    """Return OPENAI_API_KEY only for the server that OpenAI's own client would send that key to."""
    theirs = urllib3.util.parse_url(os.environ.get("OPENAI_BASE_URL") or "https://api.openai.com/v1")
    ours = urllib3.util.parse_url(url)
    return "OPENAI_API_KEY" if (ours.scheme, ours.netloc) == (theirs.scheme, theirs.netloc) else None


def _parse_retry_after(retry_after: str) -> float:
    """Parse Retry-After, allowing the non-standard fractions that servers send. Return 0 if it is unreadable."""
    with suppress(urllib3.exceptions.InvalidHeader):
        return urllib3.Retry().parse_retry_after(retry_after)
    return float(retry_after) if re.fullmatch(r"\d{1,4}\.\d+", retry_after.strip()) else 0.0


def concurrently(
    call: Callable[[T], R], items: Sequence[T], count: int, while_waiting: Callable[[], None] = lambda: None
) -> Iterator[R]:
    """Run `count` calls at once, yielding results as they come. Unlike an executor's, the threads never delay exit."""
    with ThreadPool(count) as pool:
        results = pool.imap_unordered(call, items)
        left = len(items)
        while left:
            try:
                result = results.next(timeout=1)
            except StillWaiting:
                while_waiting()
                continue
            left -= 1
            yield result
