"""Saves and loads the training states that let the same command continue a run, on any number of ranks.

A state is one safetensors file of whole tensors, so it is written atomically and belongs to no layout of ranks.
"""

import json
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Self

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from distill import log, require
from distill.checksums import find_damage, save_with_checksum
from distill.files import remove
from distill.run import ranks
from train.optim import placed_like, whole
from train.step import Trainer

FORMAT_VERSION = 1
STATES = "states"
CHECKPOINTS = "checkpoints"


@dataclass
class Progress:
    """Records how far training has come and which checkpoints are finalists. It is saved with every state."""

    step: int = 0  # Steps taken.
    shortlist: dict[str, float] = field(default_factory=dict)  # The finalists' accept lengths, by checkpoint name.
    seconds: float = 0.0  # Spent in those steps.
    evaluations: int = 0  # Evaluations done.
    checksums: dict[str, str] = field(default_factory=dict)  # The finalists' checksums, by checkpoint name.
    unlogged: dict[str, float] = field(default_factory=dict)  # The last step's metrics, until its evaluation.


def saved_states(folder: Path) -> list[Path]:
    """Return the paths of the saved states, newest first."""
    return sorted((folder / STATES).glob("step-*[0-9].safetensors"), key=lambda path: -int(path.stem[5:]))


def could_continue(folder: Path, corpus: str) -> bool:
    """Return whether training could resume on the corpus with this key: no saved state may come from another."""
    for path in saved_states(folder):
        with suppress(SafetensorError, LookupError, TypeError), safe_open(path, "pt") as file:
            if file.metadata()["corpus"] != corpus:
                return False
    return True


class Saver:
    """Saves states, and prunes old states and checkpoints. Rank 0 writes in a thread, so that training goes on."""

    def __init__(self, folder: Path, trainer: Trainer) -> None:
        self.folder = folder
        self.trainer = trainer
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, progress: Progress, wait: bool = True) -> None:
        """Save a state. Every rank must call this. Without `wait`, a failure to write is raised by the next save."""
        self._await_write()
        tensors = {}
        for name, tensor in _state(self.trainer):
            gathered = whole(tensor.detach())
            if ranks.is_main():
                tensors[name] = gathered.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if ranks.is_main():
            metadata = {"progress": json.dumps(asdict(progress)), "corpus": self.trainer.corpus.key}
            self._writing = self._thread.submit(self._write, progress.step, tensors, metadata)
        if wait:
            self._await_write()

    def _await_write(self) -> None:
        writing = self._writing
        self._writing = None
        ranks.on_main(lambda: writing and writing.result())

    def _write(self, step: int, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        folder = self.folder
        save_with_checksum(folder / STATES / f"step-{step}.safetensors", tensors, metadata, FORMAT_VERSION)
        for old in saved_states(folder)[self.trainer.config.keep_states :]:
            remove(old)
        keep_checkpoints(folder, [name for path in saved_states(folder) for name in _shortlist(path)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()  # The folder's lock must outlast the write.


def keep_checkpoints(folder: Path, names: Iterable[str]) -> None:
    """Delete every checkpoint of the run except those named."""
    for path in {*(folder / CHECKPOINTS).glob("step-*")} - {folder / CHECKPOINTS / name for name in names}:
        remove(path)


def newest_state(folder: Path) -> Path | None:
    """Return the newest undamaged state, and set aside any damaged one after it. Every rank must call this."""
    return ranks.on_main(lambda: next(filter(_intact_or_set_aside, saved_states(folder)), None))


@torch.no_grad()
def load_state(folder: Path, trainer: Trainer) -> Progress:
    """Restore the trainer from the newest undamaged state, if there is one, and return that state's progress."""
    if (path := newest_state(folder)) is None:
        return Progress()
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        keys = file.keys()
        require(
            metadata["corpus"] == trainer.corpus.key,  # The vocabulary and the order of the data come from it.
            f"{path} was trained on other replies than the target gives now, as happens when its "
            "corpus.safetensors and cache.dir are both lost. Restore either, or choose another run.dir.",
        )
        for name, tensor in _changing(trainer):
            tensor.copy_(placed_like(file.get_tensor(f"model/{name}"), tensor))
        for name, optimizer, parameter in _optimised(trainer):
            prefix = f"optimizer/{name}/"
            for key in (key for key in keys if key.startswith(prefix)):
                optimizer.state[parameter][key.removeprefix(prefix)] = placed_like(file.get_tensor(key), parameter)
    ranks.gather(None)  # Wait here, since a node may read for longer than a step's time-out allows.
    progress = ranks.on_main(lambda: _without_damaged_finalists(folder, Progress(**json.loads(metadata["progress"]))))
    log.info("Resuming after step %d.", progress.step)
    return progress


def _intact_or_set_aside(path: Path) -> bool:
    """Return whether a saved state is intact. If it is not, rename it to .damaged and warn."""
    if reason := find_damage(path, FORMAT_VERSION):
        path.replace(path.with_suffix(".damaged"))
        earlier = "the state before it" if saved_states(path.parents[1]) else "the first step"
        log.warning("Warning: %s is damaged (%s). Training falls back to %s.", path, reason, earlier)
    return reason is None


def checkpoint_checksum(folder: Path, name: str) -> str:
    value = 0
    for path in sorted(path for path in (folder / CHECKPOINTS / name).glob("*") if path.is_file()):
        with path.open("rb") as file:
            while block := file.read(1 << 24):
                value = zlib.crc32(block, value)
    return f"{value:08x}"


def _without_damaged_finalists(folder: Path, progress: Progress) -> Progress:
    for name in [
        name for name, checksum in progress.checksums.items() if checkpoint_checksum(folder, name) != checksum
    ]:
        log.warning("Warning: %s is damaged or gone, and is no finalist any more.", folder / CHECKPOINTS / name)
        del progress.shortlist[name], progress.checksums[name]
        if not progress.shortlist:  # Repeat the last evaluation, so that the present weights become a finalist.
            progress.evaluations -= 1
    return progress


def _shortlist(path: Path) -> Iterable[str]:
    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["progress"])["shortlist"]
    except (SafetensorError, LookupError, ValueError, TypeError):
        return ()


def _state(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    yield from ((f"model/{name}", tensor) for name, tensor in _changing(trainer))
    for name, optimizer, parameter in _optimised(trainer):
        kept = optimizer.state.get(parameter, {})
        yield from ((f"optimizer/{name}/{key}", kept[key]) for key in sorted(kept))


def _changing(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """Yield the draft's trainable parameters and its buffers. Building the draft restores the frozen weights."""
    yield from ((name, p) for name, p in trainer.drafter.named_parameters() if p.requires_grad)
    yield from trainer.drafter.named_buffers()


def _optimised(trainer: Trainer) -> Iterator[tuple[str, torch.optim.Optimizer, Tensor]]:
    names = {parameter: name for name, parameter in trainer.drafter.named_parameters()}
    for optimizer in trainer.optimizers:
        yield from ((names[p], optimizer, p) for group in optimizer.param_groups for p in group["params"])
