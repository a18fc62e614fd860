"""Saves and loads the snapshots that let the same command continue a run, on any number of ranks.

A snapshot is one safetensors file of whole tensors, so it is written atomically and belongs to no layout of ranks.
"""

import json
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
from distill.checksums import find_damage, folder_checksum, save_with_checksum
from distill.files import remove
from distill.run import ranks
from distill.run.folder import CHECKPOINTS, SNAPSHOTS
from train.optim import placed_like, whole
from train.step import Trainer


@dataclass
class Progress:
    """Records how far training has come and which checkpoints are finalists. It is saved with every snapshot."""

    step: int = 0  # Steps taken.
    shortlist: dict[str, float] = field(default_factory=dict)  # The finalists' accept lengths, by checkpoint name.
    seconds: float = 0.0  # Spent in those steps.
    evaluations: int = 0  # Evaluations done.
    checksums: dict[str, str] = field(default_factory=dict)  # The finalists' checksums, by checkpoint name.
    unlogged: dict[str, float] = field(default_factory=dict)  # The last step's metrics, until its evaluation.


def saved_snapshots(folder: Path) -> list[Path]:
    """Return the paths of the snapshots, newest first."""
    paths = (folder / SNAPSHOTS).glob("step-*[0-9].safetensors")
    return sorted(paths, key=lambda path: int(path.stem.removeprefix("step-")), reverse=True)


def could_continue(folder: Path, corpus: str) -> bool:
    """Return whether training could resume on the corpus with this key: no snapshot may come from another."""
    for path in saved_snapshots(folder):
        with suppress(SafetensorError, LookupError, TypeError), safe_open(path, "pt") as file:
            if file.metadata()["corpus"] != corpus:
                return False
    return True


class Saver:
    """Saves snapshots, and prunes old ones and checkpoints. Rank 0 writes in a thread, so that training goes on."""

    def __init__(self, folder: Path, trainer: Trainer) -> None:
        self.folder = folder
        self.trainer = trainer
        self._thread = ThreadPoolExecutor(1)
        self._writing: Future[None] | None = None

    def save(self, progress: Progress, wait: bool = True) -> None:
        """Save a snapshot. Every rank must call this. Without `wait`, the next save raises a failure to write."""
        self._await_write()
        tensors = {}
        for name, tensor in _snapshot_tensors(self.trainer):
            gathered = whole(tensor.detach())
            if ranks.is_main():
                tensors[name] = gathered.to("cpu", copy=True, memory_format=torch.contiguous_format)
        if ranks.is_main():
            metadata = {"progress": json.dumps(asdict(progress)), "corpus": self.trainer.corpus.key}
            self._writing = self._thread.submit(self._write, progress.step, tensors, metadata)
        if wait:
            self._await_write()

    def _await_write(self) -> None:
        pending = self._writing
        self._writing = None
        ranks.on_main(lambda: pending and pending.result())  # Every rank learns of a failure.

    def _write(self, step: int, tensors: dict[str, Tensor], metadata: dict[str, str]) -> None:
        folder = self.folder
        save_with_checksum(folder / SNAPSHOTS / f"step-{step}.safetensors", tensors, metadata)
        for old in saved_snapshots(folder)[self.trainer.config.keep_states :]:
            remove(old)
        keep_checkpoints(folder, [name for path in saved_snapshots(folder) for name in _read_shortlist(path)])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._thread.shutdown()  # The folder's lock must outlast the write.


def keep_checkpoints(folder: Path, names: Iterable[str]) -> None:
    """Delete every checkpoint of the run except those named."""
    kept = set(names)
    for path in list((folder / CHECKPOINTS).glob("step-*")):
        if path.name not in kept:
            remove(path)


def newest_snapshot(folder: Path) -> Path | None:
    """Return the newest undamaged snapshot, and set aside any damaged one after it. Every rank must call this."""
    return ranks.on_main(lambda: next(filter(_check_or_set_aside, saved_snapshots(folder)), None))


@torch.no_grad()
def load_snapshot(folder: Path, trainer: Trainer) -> Progress:
    """Restore the trainer from the newest undamaged snapshot, if there is one, and return its progress."""
    path = newest_snapshot(folder)
    if path is None:
        return Progress()
    with safe_open(path, "pt") as file:
        metadata = file.metadata()
        keys = file.keys()
        require(
            metadata["corpus"] == trainer.corpus.key,  # The vocabulary and the order of the data come from it.
            f"{path} was trained on other replies than the target gives now, as happens when its "
            "corpus.safetensors and cache.dir are both lost. Restore either, or choose another run.dir.",
        )
        for name, tensor in _draft_tensors(trainer):
            tensor.copy_(placed_like(file.get_tensor(f"model/{name}"), tensor))
        for name, optimizer, parameter in _optimizer_parameters(trainer):
            prefix = f"optimizer/{name}/"
            for key in keys:
                if key.startswith(prefix):
                    optimizer.state[parameter][key.removeprefix(prefix)] = placed_like(file.get_tensor(key), parameter)
    ranks.gather(None)  # Wait here, since a node may read for longer than a step's time-out allows.
    stored = Progress(**json.loads(metadata["progress"]))
    progress = ranks.on_main(lambda: _drop_damaged_finalists(folder, stored))
    log.info("Resuming after step %d.", progress.step)
    return progress


def _check_or_set_aside(path: Path) -> bool:
    """Return whether a snapshot is intact. If it is not, rename it to .damaged and warn."""
    reason = find_damage(path, needs_checksum=True)
    if reason:
        path.replace(path.with_suffix(".damaged"))
        earlier = "the snapshot before it" if saved_snapshots(path.parents[1]) else "the first step"
        log.warning("Warning: %s is damaged (%s). Training falls back to %s.", path, reason, earlier)
    return reason is None


def checkpoint_checksum(folder: Path, name: str) -> str:
    return folder_checksum(folder / CHECKPOINTS / name)


def _drop_damaged_finalists(folder: Path, progress: Progress) -> Progress:
    for name, checksum in list(progress.checksums.items()):
        checkpoint = folder / CHECKPOINTS / name
        if find_damage(checkpoint, checksum=checksum):
            log.warning("Warning: %s is damaged or gone, and is no finalist any more.", checkpoint)
            del progress.shortlist[name]
            del progress.checksums[name]
            if not progress.shortlist:  # Repeat the last evaluation, so that the present weights become a finalist.
                progress.evaluations -= 1
    return progress


def _read_shortlist(path: Path) -> Iterable[str]:
    try:
        with safe_open(path, "pt") as file:
            return json.loads(file.metadata()["progress"])["shortlist"]
    except (SafetensorError, LookupError, ValueError, TypeError):
        return ()


def _snapshot_tensors(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    yield from ((f"model/{name}", tensor) for name, tensor in _draft_tensors(trainer))
    for name, optimizer, parameter in _optimizer_parameters(trainer):
        kept = optimizer.state.get(parameter, {})
        yield from ((f"optimizer/{name}/{key}", kept[key]) for key in sorted(kept))


def _draft_tensors(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """Yield the draft's trainable parameters and its buffers. Building the draft restores the frozen weights."""
    yield from ((name, p) for name, p in trainer.drafter.named_parameters() if p.requires_grad)
    yield from trainer.drafter.named_buffers()


def _optimizer_parameters(trainer: Trainer) -> Iterator[tuple[str, torch.optim.Optimizer, Tensor]]:
    names = {parameter: name for name, parameter in trainer.drafter.named_parameters()}
    for optimizer in trainer.optimizers:
        yield from ((names[p], optimizer, p) for group in optimizer.param_groups for p in group["params"])
