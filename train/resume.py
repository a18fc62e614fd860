"""The states that let the same command continue a run, on any number of ranks.

A state is one safetensors file of whole tensors, so it is written atomically and belongs to no layout of ranks.
"""

import json
import logging
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from conf import ranks
from distill.errors import first_line, require
from distill.files import atomic, remove
from distill.optim import placed_like, whole
from train.step import Trainer

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
STATES, CHECKPOINTS = "states", "checkpoints"


@dataclass
class Progress:
    step: int = 0  # Steps taken.
    shortlist: dict[str, float] = field(default_factory=dict)  # The finalists' accept lengths, by checkpoint name.
    seconds: float = 0.0  # Spent in those steps.
    evaluations: int = 0  # Done.
    checksums: dict[str, str] = field(default_factory=dict)  # Of the finalists.
    unlogged: dict[str, float] = field(
        default_factory=dict
    )  # The last step's metrics, while they await its evaluation.


def saved_states(folder: Path) -> list[Path]:
    """The newest first."""
    return sorted((folder / STATES).glob("step-*[0-9].safetensors"), key=lambda path: -int(path.stem[5:]))


def save_state(folder: Path, trainer: Trainer, progress: Progress) -> None:
    """Every rank calls this, and rank 0 writes."""
    tensors = {}
    for name, tensor in _state(trainer):
        gathered = whole(tensor.detach())
        if ranks.is_main():
            tensors[name] = gathered.cpu().contiguous()

    def write() -> None:
        metadata = {"format_version": str(FORMAT_VERSION), "progress": json.dumps(asdict(progress))}
        metadata["corpus"] = trainer.corpus.key
        metadata["checksum"] = _checksum(metadata, (tensors[name] for name in sorted(tensors)))
        with atomic(folder / STATES / f"step-{progress.step}.safetensors") as scratch:
            save_file(tensors, scratch, metadata)
        for old in saved_states(folder)[trainer.config.keep_states :]:
            remove(old)
        keep_checkpoints(folder, [name for path in saved_states(folder) for name in _shortlist(path)])

    ranks.on_main(write)


def keep_checkpoints(folder: Path, names: Iterable[str]) -> None:
    for path in {*(folder / CHECKPOINTS).glob("step-*")} - {folder / CHECKPOINTS / name for name in names}:
        remove(path)


@torch.no_grad()
def load_state(folder: Path, trainer: Trainer) -> Progress:
    """Restore the trainer from the newest state that is whole, if there is one."""
    path = ranks.on_main(lambda: next((path for path in saved_states(folder) if _is_whole(folder, path)), None))
    if path is None:
        return Progress()
    with safe_open(path, "pt") as file:
        metadata, keys = file.metadata(), file.keys()
        require(
            metadata["corpus"] == trainer.corpus.key,  # The vocabulary and the order of the data come from it.
            f"{path} was trained on other replies than the target gives now, as happens in another precision or "
            "after its cache is lost. Restore cache.dir and the precision, or choose another run.dir.",
        )
        for name, tensor in _changing(trainer):
            tensor.copy_(placed_like(file.get_tensor(f"model/{name}"), tensor))
        for name, optimizer, parameter in _optimised(trainer):
            prefix = f"optimizer/{name}/"
            for key in (key for key in keys if key.startswith(prefix)):
                optimizer.state[parameter][key.removeprefix(prefix)] = placed_like(file.get_tensor(key), parameter)
    ranks.gather(None)  # Reading may take one node longer than a step may.
    progress = ranks.on_main(lambda: _without_damaged_finalists(folder, Progress(**json.loads(metadata["progress"]))))
    log.info("Resuming after step %d.", progress.step)
    return progress


def _is_whole(folder: Path, path: Path) -> bool:
    """One that is not is set aside."""
    try:
        with safe_open(path, "pt") as file:
            metadata = dict(file.metadata() or {})
            require(int(metadata["format_version"]) <= FORMAT_VERSION, f"{path} needs a newer Draftsmith. Upgrade.")
            if metadata.pop("checksum") == _checksum(metadata, map(file.get_tensor, sorted(file.keys()))):
                return True
        reason = "its checksum fails"
    except (SafetensorError, LookupError, ValueError, TypeError) as error:
        reason = first_line(error)
    path.replace(path.with_suffix(".damaged"))
    earlier = "the state before it" if saved_states(folder) else "the first step"
    log.warning("Warning: %s is damaged (%s). Training falls back to %s.", path, reason, earlier)
    return False


def _checksum(metadata: dict[str, str], tensors: Iterable[Tensor]) -> str:
    value = zlib.crc32(json.dumps(metadata, sort_keys=True).encode())
    for tensor in tensors:
        value = zlib.crc32(tensor.reshape(-1).view(torch.uint8).numpy().data, value)
    return f"{value:08x}"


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
        if not progress.shortlist:  # The present weights take its place.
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
    """All but frozen weights, which building the draft restores."""
    yield from ((name, p) for name, p in trainer.drafter.named_parameters() if p.requires_grad)
    yield from trainer.drafter.named_buffers()


def _optimised(trainer: Trainer) -> Iterator[tuple[str, torch.optim.Optimizer, Tensor]]:
    names = {parameter: name for name, parameter in trainer.drafter.named_parameters()}
    for optimizer in trainer.optimizers:
        yield from ((names[p], optimizer, p) for group in optimizer.param_groups for p in group["params"])
