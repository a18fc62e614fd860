"""The flat layout that engines load: config.json beside safetensors."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from distill.errors import UserError, first_line, require
from distill.files import write_json
from distill.pretrained import Pretrained


def save_flat(
    folder: Path, config: Any, fields: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Write a transformers config with the family's `fields` on top, and the tensors in `dtype`."""
    rope = dict(config.rope_parameters)
    # Readers from before transformers 5 would silently fall back to the default RoPE without these two.
    legacy = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    name = str(dtype).removeprefix("torch.")
    write_json(folder / "config.json", config.to_diff_dict() | legacy | {"dtype": name, "torch_dtype": name} | fields)
    stored = {k: v.detach().to("cpu", dtype if v.is_floating_point() else v.dtype) for k, v in tensors.items()}
    save_file({k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors", metadata={"format": "pt"})


def read_tensors(source: Pretrained) -> dict[str, Tensor]:
    path = source.file("model.safetensors")
    if path is None:
        raise UserError(f"{source.name} holds no model.safetensors. Other formats are not loaded: they can run code.")
    try:
        return load_file(path)
    except SafetensorError as error:
        raise UserError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from error


def load_strictly(module: nn.Module, tensors: dict[str, Tensor], source: Pretrained) -> None:
    """A lenient load would leave random weights, and a draft that is merely slow."""
    expected = {name: tuple(tensor.shape) for name, tensor in module.state_dict().items()}
    found = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    wrong = sorted({name for name, _ in expected.items() ^ found.items()})
    require(not wrong, f"{source.name} has missing, unknown or misshapen tensors: {', '.join(wrong[:5])}.")
    module.load_state_dict(tensors)


def require_fit(source: Pretrained, config: Any, target: Pretrained) -> None:
    """A draft that reads the target's features only works on a target of the same sizes."""
    for name in ("hidden_size", "vocab_size"):
        ours, theirs = getattr(config, name), getattr(target.config, name)
        require(
            ours == theirs,
            f"{source.name} was made for a target with {name} {ours}, and {target.name} has {theirs}. "
            "Set target.model to the draft's own target.",
        )
