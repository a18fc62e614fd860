"""The flat layout that engines load: config.json beside safetensors."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from distill.errors import UserError, first_line, require
from distill.files import read_json, write_json
from distill.pretrained import Pretrained


def save_flat(
    folder: Path, config: Any, fields: dict[str, Any], tensors: dict[str, Tensor], dtype: torch.dtype
) -> None:
    """Write a transformers config with the family's `fields` on top, and the tensors in `dtype`."""
    rope = dict(config.rope_parameters)
    # Readers from before transformers 5 would silently fall back to the default RoPE without these two.
    legacy = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": None if rope["rope_type"] == "default" else rope}
    name = str(dtype).removeprefix("torch.")
    # transformers' DFlash class refuses a null window.
    settings = {key: value for key, value in config.to_diff_dict().items() if value or key != "sliding_window"}
    write_json(folder / "config.json", settings | legacy | {"dtype": name, "torch_dtype": name} | fields)
    stored = {k: v.detach().to("cpu", dtype if v.is_floating_point() else v.dtype) for k, v in tensors.items()}
    save_file({k: v.contiguous() for k, v in stored.items()}, folder / "model.safetensors", metadata={"format": "pt"})


def open_draft(name: str) -> tuple[Pretrained, dict[str, Any]]:
    """The files and config.json of a draft folder, a run folder or a hub id. No weights are read."""
    best = Path(name).expanduser() / "best"
    source = Pretrained(str(best) if best.is_dir() else name)
    return source, read_json((source.base or source).folder / "config.json")


def weight_files(source: Pretrained) -> list[Path]:
    index = source.file("model.safetensors.index.json")
    names = sorted(set(read_json(index)["weight_map"].values())) if index else ["model.safetensors"]
    paths = [source.file(name) if Path(name).name == name else None for name in names]
    for name, path in zip(names, paths, strict=True):
        require(
            path,
            f"{source.name} holds no {name}. Other formats than safetensors are not loaded, since they can run code. "
            "Convert a .bin that you trust with safetensors.torch.save_file(torch.load(...), ...).",
        )
    return list(filter(None, paths))


def stored_tensors(source: Pretrained) -> Iterator[tuple[str, Tensor]]:
    for path in weight_files(source):
        try:
            with safe_open(path, "pt") as file:
                names = file.keys()
                yield from ((name, file.get_tensor(name)) for name in names)
        except SafetensorError as error:
            raise UserError(f"{path} is damaged ({first_line(error)}). Copy or download it again.") from error


def read_tensors(source: Pretrained, target_size: int) -> tuple[dict[str, Tensor], Tensor]:
    """The weights, and the target ids of the draft's vocabulary."""
    # speculators may save copies of the target's norm and head, which only its loss uses.
    tensors = {name: tensor for name, tensor in stored_tensors(source) if not name.startswith("verifier_")}
    tensors.pop("t2d", None)
    offsets = tensors.pop("d2t", torch.zeros(target_size, dtype=torch.long))
    vocabulary = offsets + torch.arange(len(offsets))
    fits = vocabulary[0] >= 0 and vocabulary[-1] < target_size and (vocabulary.diff() > 0).all()
    require(fits, f"The d2t of {source.name} does not hold offsets to ascending ids of the target.")
    return tensors, vocabulary


def require_fit(source: Pretrained, fields: dict[str, Any], target: Pretrained) -> None:
    """A draft that reads the target's features only works on a target of the same sizes."""
    layers = fields.get("num_target_layers") or target.config.num_hidden_layers
    sizes = {name: fields.get(name) for name in ("hidden_size", "vocab_size")} | {"num_hidden_layers": layers}
    for name, ours in sizes.items():
        theirs = getattr(target.config, name)
        require(
            ours == theirs,
            f"{source.name} was made for a target with {name} {ours}, and {target.name} has {theirs}. "
            "Set target.model to the draft's own target.",
        )
