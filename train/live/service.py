"""Puts a draft into the user's running server, and reads from its counters how the draft does there.

The server gets no request to generate anything, so only its own traffic moves the counters.
"""

import subprocess
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from conf.schema import Config
from distill import UserError, log, require
from distill.drafters import open_draft, saved_traits
from distill.drafters.checkpoint import have_same_shape, stored_tensors
from distill.engines import engines
from distill.engines.client import Client
from distill.engines.launch import find_program
from distill.engines.process import engine_environment
from distill.engines.waves import Counters
from distill.targets import Pretrained

POLL_SECONDS = 2.0
_SILENT_SECONDS = 60.0  # A server that was up, and then gives no answer for so long, has crashed.
_LEAST_ROUNDS = 200  # Fewer say too little about an accept length.
# Of the accepted draft tokens a round. An engine's cuts and its traffic move those, and a broken draft has hardly any.
_OF_PREDICTED = 0.7
_OF_EARLIER = 0.85
_BETTER = 1.05
_FIXED = ("sliding_window", "rope_parameters", "num_attention_heads")  # A server reads these only as it starts.


class Watched(NamedTuple):
    """Holds what a server's counters have moved by."""

    accept_length: float
    depth: float | None  # The mean, if the engine tells.


class Service:
    """Stands for the server that `refresh.server` names, and for the command that restarts it."""

    def __init__(self, config: Config, target: Pretrained) -> None:
        """Refuse settings with which no draft could reach the server."""
        self._settings = settings = config.refresh
        self._target = target
        self._start_seconds = 60 * config.serve.start_minutes
        self._restart = settings.restart and find_program(settings.restart, "", key="refresh.restart")
        self._traits = config.drafter.family_traits
        self._client = None
        self._began: Counters | None = None
        self._may_restart = False  # The command may return while the old server still answers.
        if settings.server:
            name = config.serve.engine
            require(name and engines()[name].has_server, "refresh.server needs serve.engine, to know what runs there.")
            self._engine = engines()[str(name)]
            own = replace(config.server, key_variable=settings.key_variable, model=target.name, retries=0)
            self._client = Client(settings.server, own)
            fault = f"{name} cannot take this kind of draft while it runs."
            can_swap = self._traits and self._engine.swaps(self._traits, same_vocabulary=True)
            require(self._restart or can_swap, f"{fault} Set refresh.restart to your command that restarts it.")

    @property
    def restarts(self) -> bool:
        return bool(self._restart)

    @property
    def is_watched(self) -> bool:
        return self._client is not None

    @property
    def keeps_vocabulary(self) -> bool:
        """Return whether a draft with another vocabulary could not be put into service."""
        if self._restart or not (self._client and self._traits):
            return False
        return not self._engine.swaps(self._traits, same_vocabulary=False)

    def begin_watching(self) -> None:
        """Note the counters, so that the draft in service is measured while its successor trains."""
        if not self._client:
            return
        try:
            self._client.text("/v1/models")
        except UserError as error:  # A restart may bring it up.
            require(self._restart, str(error))
        else:
            self._began = self._counters()

    def earlier(self) -> Watched | None:
        """Return how the draft in service has done since `begin_watching`, if the server had the traffic to tell."""
        with suppress(UserError):
            if self._began:
                return _moved(self._began, self._counters(), _LEAST_ROUNDS)
        return None

    def install(self, draft: Path, served: Path | None) -> None:
        """Put a draft into service in place of the one that is `served`: in place if that works, or by a restart."""
        if self._client:
            try:
                require(served and self._fits_in_place(draft, served), "The server cannot take this draft in place.")
                self._engine.swap(self._client, draft)
            except UserError as error:
                require(self._restart, f"{error} Set refresh.restart to restart it instead.")
                log.info("%s", error)
            else:
                log.info("The server has taken the draft in place.")
                return
        if self._restart:
            self._run_restart()

    def watch(self) -> Watched | None:
        """Wait for `refresh.watch_rounds` rounds of the server's own traffic. Return None if too few come in time."""
        if not self._client:
            return None
        wanted = self._settings.watch_rounds
        log.info("Watching %s for %d rounds.", self._client.root, wanted)
        began = last = self._await_counters(self._start_seconds)
        deadline = time.monotonic() + 60 * self._settings.watch_minutes
        while True:
            now = self._await_counters(self._start_seconds if self._may_restart else _SILENT_SECONDS)
            if now.steps < last.steps:
                require(self._may_restart, "The server has restarted by itself with this draft.")
                self._may_restart = False
                began = now
            last = now
            is_late = time.monotonic() > deadline
            if (watched := _moved(began, now, min(wanted, _LEAST_ROUNDS) if is_late else wanted)) or is_late:
                return watched
            time.sleep(POLL_SECONDS)

    def _counters(self) -> Counters:
        return self._engine.lifetime_counters(self._client) if self._client else Counters()

    def _await_counters(self, seconds: float) -> Counters:
        """Return the counters, once the server answers."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                return self._counters()
            except UserError as error:
                require(time.monotonic() < deadline, f"The server gave no counters for {seconds:g} s. {error}")
                time.sleep(POLL_SECONDS)

    def _fits_in_place(self, draft: Path, served: Path) -> bool:
        """Return whether two drafts differ only in their weights, and the engine can swap those."""
        names = str(draft), str(served)
        traits = [saved_traits(name, self._target) for name in names]
        new, old = ([each.layout, *(getattr(each.config, key, None) for key in _FIXED)] for each in traits)
        if new != old or not have_same_shape(*names):
            return False
        maps = [dict(stored_tensors(open_draft(name)[0])).get("d2t", torch.zeros(0)) for name in names]
        return self._engine.swaps(traits[0], same_vocabulary=torch.equal(*maps))

    def _run_restart(self) -> None:
        """Run the user's command. A server that it leaves running outlives this job, and holds none of its files."""
        log.info("Restarting the server.")
        try:
            code = subprocess.call(
                self._restart,
                stdin=subprocess.DEVNULL,
                env=engine_environment(Path(self._restart[0])),
                start_new_session=True,
                timeout=self._start_seconds,
            )
        except subprocess.TimeoutExpired:
            raise UserError("refresh.restart did not return within serve.start_minutes.") from None
        except OSError as error:
            raise UserError(f"refresh.restart cannot be run: {error}") from None
        require(not code, f"refresh.restart exited with code {code}.")
        self._may_restart = True


def shortfall(watched: Watched, earlier: Watched | None, by_depth: list[float]) -> str | None:
    """Say how a draft falls short in the server, if it does. `by_depth` has its replayed accept lengths."""
    accepted = watched.accept_length - 1
    predicted = float(np.interp(watched.depth or len(by_depth), range(1, len(by_depth) + 1), by_depth))
    found = f"The server counts an accept length of {watched.accept_length:.2f}"
    if earlier and accepted < _OF_EARLIER * (earlier.accept_length - 1):
        return f"{found}, after {earlier.accept_length:.2f} with the draft before."
    is_gain = earlier and accepted > _BETTER * (earlier.accept_length - 1)
    if accepted < _OF_PREDICTED * (predicted - 1) and not is_gain:
        return f"{found}, where the test gave {predicted:.2f}."
    return None


def _moved(before: Counters, after: Counters, least: int) -> Watched | None:
    steps, proposed, accepted = (now - then for then, now in zip(before, after, strict=True))
    return Watched(1 + accepted / steps, proposed / steps or None) if steps >= least else None
