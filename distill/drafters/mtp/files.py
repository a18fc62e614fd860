"""Reads an MTP head from a target's files or from its own folder, and writes it in the form that it was read in.

Engines build the head from the target's config, so its names, its experts and its quantisation must stay the target's.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from filelock import FileLock
from safetensors import safe_open
from torch import Tensor

from distill import atomic, digest, file_digest, read_json, require, write_json
from distill.checksums import save_weights
from distill.drafters.mtp.layouts import LAYOUTS, HeadLayout
from distill.targets import Pretrained
from distill.targets.outline import Outline

MARK = "mtp_head_only"  # In the config.json of a folder that holds the head without its target.
# The target's tensors that the engines' loaders and llama.cpp's converter look for beside the head.
_SHARED = re.compile(r"((model|language_model|backbone)\.)*(embed_tokens|embeddings|norm|norm_f|lm_head)\.weight")
_ENDS = r"(embed_tokens|embeddings)\.weight$", r"(lm_head|shared_head\.head)\.weight$"
_COUNTS = ("num_nextn_predict_layers", "mtp_num_hidden_layers")
_ANY_HEAD = re.compile(r"\b(mtp|eh_proj)[._]")
_SCALES = "_scale_inv"
_HALVES = {"gate_up_proj": ("gate_proj", "up_proj")}


@dataclass(frozen=True)
class HeadFiles:
    """Translates between the tensors of our model and those of a checkpoint that holds a head."""

    pretrained: Pretrained  # A target or a saved head, and no adapter.

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    @property
    def layout(self) -> HeadLayout:
        return LAYOUTS[self.pretrained.config.model_type]

    @cached_property
    def root(self) -> str | None:
        """Return what the names of the head's tensors begin with, or None if there is no head that we can read."""
        return self._find_root(self.shards) if self.pretrained.config.model_type in LAYOUTS else None

    @cached_property
    def shards(self) -> dict[str, str]:
        """Map the model's tensors to their files. If the head is not among them, add one from the files beside."""
        shards = self.pretrained.shards
        if self.pretrained.config.model_type not in LAYOUTS or self._find_root(shards):
            return shards
        beside = self.pretrained.side_shards
        root = self._find_root(beside)
        return shards | {name: file for name, file in beside.items() if root and name.startswith(root)}

    def _find_root(self, names: Iterable[str]) -> str | None:
        projection = self.layout.names["fc."] + "weight"
        ending = self.layout.root.format(self.pretrained.config.num_hidden_layers) + projection
        return next((name.removesuffix(projection) for name in names if f".{name}".endswith(f".{ending}")), None)

    def require_head(self) -> None:
        name = self.pretrained.name
        kind = self.pretrained.config.model_type
        known = f"Heads are read from {', '.join(LAYOUTS)}. Choose another drafter=."
        require(kind in LAYOUTS, f"{name} is a {kind}, which has no native MTP head that is known here. {known}")
        if isinstance(self.pretrained, Outline) and not self.shards:  # Only the weights' names could tell.
            return
        lost = "Saving a model with transformers drops it, so a fine-tune can start from its base's, as drafter.init."
        require(self.root, f"The files of {name} hold no native MTP head. {lost}")
        second = self.layout.second.format(self.pretrained.config.num_hidden_layers + 1)
        require(not any(second in each for each in self.shards), f"{name} has several MTP layers; only one is read.")
        packed = [
            each for each in self._head_names if re.search(r"\.(qweight|weight_packed|weight_scale)$|_blocks$", each)
        ]
        require(not packed, f"The MTP head of {name} is quantised otherwise than as FP8 blocks, as in {packed[:1]}.")

    @property
    def key(self) -> str:
        """Hash the config and those files that the head is taken from."""
        files = sorted({"config.json", *(self.shards[name] for name in self._saved_names)})
        return digest([file_digest(self._path(name)) for name in files])

    def read(self, name: str) -> Tensor:
        """Return the tensor that our model has under `name`, in which a layer's experts are one tensor."""
        parts = [torch.cat([self._weight(half) for half in halves]) for halves in self._stored_parts(name)]
        return parts[0] if self._is_whole(name) else torch.stack(parts)

    def read_shared(self, ending: str) -> Tensor | None:
        """Return the target's embedding, last norm or head, by the last part of its name, if the files hold it."""
        names = (name for name in self.shards if _SHARED.fullmatch(name) and f".{name}".endswith(f".{ending}.weight"))
        return next(map(self._weight, names), None)

    def unread(self, names: list[str]) -> list[str]:
        """List the head's tensors that a model with these names has no place for, besides those that it needs not."""
        used = {half for name in names for halves in self._stored_parts(name) for half in halves}
        spare = rf"{_SCALES}$|\.(indexer|embed_tokens|shared_head\.head|rotary_emb)\.|\.(input|k|v)_scale$"
        return [name for name in self._head_names if name not in used and not re.search(spare, name)]

    def write(self, folder: Path, trained: dict[str, Tensor], ends: tuple[Tensor, Tensor] | None = None) -> None:
        """Write the head as a checkpoint of its own, with `trained` tensors, by our names, in place of the stored.

        `ends` are the present target's embedding and output head, which a fine-tune may have changed.
        """
        tensors = {name: self._read_stored(name) for name in self._saved_names}
        for pattern, weight in zip(_ENDS, ends or (), strict=False):
            for name in [name for name in tensors if re.search(pattern, name) and tensors[name].itemsize > 1]:
                tensors[name] = weight.to("cpu", tensors[name].dtype, copy=True)
        for name, tensor in trained.items():
            for halves, part in zip(
                self._stored_parts(name), [tensor] if self._is_whole(name) else tensor, strict=True
            ):
                for half, weight in zip(halves, part.detach().cpu().chunk(len(halves)), strict=True):
                    tensors |= self._stored_form(half, weight.clone())
        write_json(folder / "config.json", read_json(self.pretrained.folder / "config.json") | {MARK: True})
        save_weights(folder / "model.safetensors", {name: tensor.contiguous() for name, tensor in tensors.items()})

    @cached_property
    def _head_names(self) -> list[str]:
        return [name for name in self.shards if name.startswith(str(self.root))]

    @property
    def _saved_names(self) -> list[str]:
        return [*self._head_names, *(name for name in self.shards if _SHARED.fullmatch(name.removesuffix(_SCALES)))]

    def _path(self, name: str) -> Path:
        path = self.pretrained.file(name) if Path(name).name == name else None
        require(path, f"{self.pretrained.name} lacks {name}, which holds a part of its MTP head.")
        return Path(str(path))

    def _read_stored(self, name: str) -> Tensor:
        require(name in self.shards, f"The MTP head of {self.pretrained.name} lacks {name}.")
        with self.pretrained.reading(), safe_open(self._path(self.shards[name]), "pt") as file:
            return file.get_tensor(name)

    def _stored_name(self, name: str) -> str:
        ours = next(filter(name.startswith, self.layout.names))
        return f"{self.root}{self.layout.names[ours]}{name.removeprefix(ours)}"

    def _is_whole(self, name: str) -> bool:
        return ".experts." not in name or self._stored_name(name) in self.shards

    def _stored_parts(self, name: str) -> Iterator[list[str]]:
        """Yield the stored names of a tensor: just one, or for each expert those of its one or two matrices."""
        if self._is_whole(name):
            yield [self._stored_name(name)]
            return
        experts, _, kind = self._stored_name(name).rpartition(".")
        numbers = {
            each.removeprefix(experts).split(".")[1] for each in self._head_names if each.startswith(f"{experts}.")
        }
        for number in range(max(1, len(numbers))):
            yield [f"{experts}.{number}.{half}.weight" for half in _HALVES.get(kind, (kind,))]

    def _weight(self, name: str) -> Tensor:
        weight = self._read_stored(name)
        if name + _SCALES not in self.shards:
            return weight
        return weight.float() * self._spread(self._read_stored(name + _SCALES).float(), weight)

    def _stored_form(self, name: str, weight: Tensor) -> dict[str, Tensor]:
        """Return a weight as the checkpoint would hold it: where that is FP8, with a new scale for each block."""
        if name + _SCALES not in self.shards:
            return {name: weight}
        kind = self._read_stored(name).dtype
        old = self._read_stored(name + _SCALES)
        largest = F.max_pool2d(weight.float().abs()[None], self._block(weight), ceil_mode=True)[0]
        scales = largest.clamp(min=1e-12) / torch.finfo(kind).max
        if self.pretrained.quantisation.get("scale_fmt") == "ue8m0":  # Its kernels take only powers of two.
            scales = scales.log2().ceil().exp2()
        scales = scales.to(old.dtype).view(old.shape)
        limits = torch.finfo(kind)
        scaled = (weight.float() / self._spread(scales.float(), weight)).clamp(limits.min, limits.max)
        return {name: scaled.to(kind), name + _SCALES: scales}

    def _block(self, weight: Tensor) -> list[int]:
        return list(self.pretrained.quantisation.get("weight_block_size") or weight.shape[-2:])

    def _spread(self, scales: Tensor, weight: Tensor) -> Tensor:
        rows, columns = self._block(weight)
        spread = torch.atleast_2d(scales).repeat_interleave(rows, -2).repeat_interleave(columns, -1)
        return spread[..., : weight.shape[-2], : weight.shape[-1]]


def ships_head(target: Pretrained) -> bool:
    """Return whether a target's files hold a head, be it of a kind that `HeadFiles.require_head` refuses."""
    model = target.base or target
    if model.config.model_type in LAYOUTS:
        return HeadFiles(model).root is not None
    if not any(getattr(model.config, key, None) for key in _COUNTS):
        return False
    return any(map(_ANY_HEAD.search, model.shards)) or any(map(_ANY_HEAD.search, model.side_shards))


def extract_head(target: Pretrained, root: Path) -> Path:
    """Copy a target's head to a folder under `root`, unless it is there, and return that folder."""
    files = HeadFiles(target.base or target)
    files.require_head()
    folder = root / files.key / "native"
    with FileLock(folder.parent / "lock"):
        if not folder.exists():
            with atomic(folder, is_model=True) as scratch:
                scratch.mkdir()
                files.write(scratch, {})
                target.copy_tokenizer(scratch)
    return folder
