"""The state that lets the same command continue a run."""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.errors import UserError, require
from distill.files import atomic
from train.step import Trainer

FORMAT_VERSION = 1


@dataclass
class Progress:
    step: int = 0  # Steps taken.
    shortlist: dict[str, float] = field(default_factory=dict)  # The finalists' accept lengths, by checkpoint name.
    seconds: float = 0.0  # Spent in those steps.
    evaluations: int = 0  # Done.


def save_state(path: Path, trainer: Trainer, progress: Progress) -> None:
    tensors = {f"model/{name}": tensor for name, tensor in _changing(trainer)}
    for name, optimizer, parameter in _optimised(trainer):
        tensors |= {f"optimizer/{name}/{key}": value for key, value in optimizer.state.get(parameter, {}).items()}
    metadata = {"format_version": str(FORMAT_VERSION), "progress": json.dumps(asdict(progress))}
    metadata["corpus"] = trainer.corpus.key
    with atomic(path) as scratch:
        save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, scratch, metadata)


@torch.no_grad()
def load_state(path: Path, trainer: Trainer) -> Progress:
    """Restore the trainer, if there is a state."""
    if not path.exists():
        return Progress()
    try:
        with safe_open(path, "pt") as file:
            metadata, keys = file.metadata(), file.keys()
            require(int(metadata["format_version"]) <= FORMAT_VERSION, f"{path} needs a newer Draftsmith. Upgrade.")
            require(
                metadata["corpus"] == trainer.corpus.key,  # The vocabulary and the order of the data come from it.
                f"{path} was trained on other replies than the target gives now, as happens in another precision or "
                "after its cache is lost. Restore cache.dir and the precision, or choose another run.dir.",
            )
            for name, tensor in _changing(trainer):
                tensor.copy_(file.get_tensor(f"model/{name}"))
            for name, optimizer, parameter in _optimised(trainer):
                prefix = f"optimizer/{name}/"
                for key in (key for key in keys if key.startswith(prefix)):
                    optimizer.state[parameter][key.removeprefix(prefix)] = file.get_tensor(key).to(parameter, copy=True)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({error}). Delete it to train again from the start.") from error
    return Progress(**json.loads(metadata["progress"]))


def _changing(trainer: Trainer) -> Iterator[tuple[str, Tensor]]:
    """All but frozen weights, which building the draft restores."""
    yield from ((name, p) for name, p in trainer.drafter.named_parameters() if p.requires_grad)
    yield from trainer.drafter.named_buffers()


def _optimised(trainer: Trainer) -> Iterator[tuple[str, torch.optim.Optimizer, Tensor]]:
    names = {parameter: name for name, parameter in trainer.drafter.named_parameters()}
    for optimizer in trainer.optimizers:
        yield from ((names[p], optimizer, p) for group in optimizer.param_groups for p in group["params"])
