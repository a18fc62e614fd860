"""Metrics go to metrics.jsonl, which is the record, and to W&B, whose failures never stop a run."""

import json
import logging
import netrc
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self
from urllib.parse import urlparse

from conf.runs import flatten
from conf.schema import Config
from distill.errors import first_line
from distill.files import atomic

log = logging.getLogger(__name__)

_START_SECONDS, _FINISH_SECONDS = 30, 120


class Tracker:
    def __init__(self, config: Config, folder: Path) -> None:
        self.path = folder / "metrics.jsonl"
        self._run: Any = None
        mode = wandb_mode(config.wandb.mode)
        for attempt in dict.fromkeys([mode, "offline"]) if mode != "disabled" else ():
            if self._run is None:
                with _tolerated(f"start {attempt}"):
                    self._run = _start(config, folder, attempt)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps({"step": step} | metrics) + "\n")
        if self._run is not None:
            with _tolerated("log"):
                self._run.log({"step": step} | metrics)

    def rewind(self, step: int) -> None:
        """Forget what an interrupted job logged after its last save, since those steps will be taken again."""
        if self.path.exists():
            whole = [line for line in self.path.read_text().splitlines(keepends=True) if line.endswith("\n")]
            with atomic(self.path) as scratch:
                scratch.write_text("".join(line for line in whole if json.loads(line)["step"] <= step))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type | None, *_: object) -> None:
        if self._run is not None:
            with _tolerated("finish"):
                self._run.finish(exit_code=int(error is not None))


def wandb_mode(mode: str) -> str:
    """With no login, W&B would ask for one and wait."""
    if mode == "auto":
        mode = os.environ.get("WANDB_MODE", "online")
    if mode == "online" and not _logged_in():
        log.info("No W&B login, so it logs offline; `wandb sync` uploads the run later.")
        return "offline"
    return mode


def _logged_in() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    with suppress(OSError, netrc.NetrcParseError):
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    return False


def _start(config: Config, folder: Path, mode: Any) -> Any:
    if mode == "offline":
        os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb  # Slow to import, and it reads the variable above.

    timeouts: dict[str, Any] = {"init_timeout": _START_SECONDS, "finish_timeout": _FINISH_SECONDS}
    # The console is not captured, because a warning can quote a prompt.
    settings = wandb.Settings(mode=mode, silent=mode == "offline", console="off", **timeouts)
    place: dict[str, Any] = {
        "project": config.wandb.project,
        "entity": config.wandb.entity,
        "name": folder.name,
        "dir": folder,
    }
    run = wandb.init(config=flatten(config), settings=settings, **place)
    run.define_metric("*", step_metric="step")
    return run


@contextmanager
def _tolerated(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Whatever it is, the run is worth more than its dashboard.
        log.warning("W&B could not %s: %s", action, first_line(error))
