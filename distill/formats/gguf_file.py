"""Writes a GGUF file, and reads it back against what it was made from."""

import tempfile
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from distill import require
from distill.drafters import Traits
from distill.formats.gguf_models import GgufAdapter, GgufModel
from distill.formats.merged import merged_copy
from distill.targets import Pretrained
from distill.targets.lora import Adapter

_TYPES = gguf.GGMLQuantizationType
_STORED = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}
_ROUNDING = {"F32": 0.0, "F16": 1e-3, "BF16": 4e-3, "Q8_0": 5e-3, "Q4_0": 0.13}  # Of a tensor's largest value.


def write_draft_gguf(path: Path, pretrained: Pretrained, draft: Traits, *, target: Pretrained, dtype: str) -> None:
    write_gguf(path, GgufModel.from_draft(pretrained, draft, target), dtype)


def require_writable(target: Pretrained) -> None:
    """Refuse a target whose architecture or tokenizer cannot be written as GGUF here."""
    GgufModel.from_model(target.base or target, target).metadata()


def write_target_gguf(path: Path, target: Pretrained, dtype: str) -> None:
    """Write the target, with any adapter merged in."""
    with merged_copy(target, path.parent) as whole:
        write_gguf(path, GgufModel.from_model(whole, whole), dtype)


def write_adapter_gguf(path: Path, adapter: Adapter, target: Pretrained) -> None:
    write_gguf(path, GgufAdapter.on(target, adapter), "auto")


def write_gguf(path: Path, model: GgufModel, dtype: str) -> None:
    metadata = model.metadata()
    writer = gguf.GGUFWriter(path, model.architecture, use_temp_file=True)
    writer.temp_file = tempfile.TemporaryFile(dir=path.parent)  # noqa: SIM115  /tmp may not hold a whole model.
    for key, value in metadata.items():
        kind = gguf.GGUFValueType.UINT32 if type(value) is int else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(key, value, kind)
    for name, tensor in model.tensors():
        if tensor.is_floating_point():
            kind = _choose_type(tensor[0] if name.endswith("_exps.weight") else tensor, dtype)  # A stack of matrices.
            writer.add_tensor(name, gguf.quantize(tensor.float().numpy(), kind), raw_dtype=kind)
        else:
            writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    _require_same_contents(path, model, metadata)


def _choose_type(tensor: Tensor, dtype: str) -> Any:
    """Choose a tensor's GGML type. llama.cpp wants all but matrices in fp32, and quantises only whole blocks."""
    dtype = _STORED.get(tensor.dtype, "f32") if dtype == "auto" else dtype
    keeps = tensor.ndim != 2 or len(tensor) == 1 or (dtype.startswith("q") and tensor.shape[-1] % 32)
    return _TYPES.F32 if keeps else _TYPES[dtype.upper()]


def _require_same_contents(path: Path, model: GgufModel, metadata: dict[str, Any]) -> None:
    reader = gguf.GGUFReader(path)
    wrong = [key for key, value in metadata.items() if not _same_value(reader.get_field(key), value)]
    written = {tensor.name: tensor for tensor in reader.tensors}
    for name, tensor in model.tensors():
        if name not in written or not _same_tensor(written.pop(name), tensor):
            wrong.append(name)
    names = ", ".join([*wrong, *written][:5])
    require(not names, f"{path.name} reads back with other {names}, so it was dropped. Try export.dtype=f32.")


def _same_value(field: Any, value: Any) -> bool:
    return field is not None and field.contents() == (float(np.float32(value)) if isinstance(value, float) else value)


def _same_tensor(written: Any, tensor: Tensor) -> bool:
    if tuple(reversed(written.shape.tolist())) != tensor.shape:
        return False
    if not tensor.is_floating_point():
        return np.array_equal(written.data, tensor.numpy())
    original = tensor.float().numpy()
    values = gguf.dequantize(written.data, written.tensor_type)
    return bool(np.abs(values - original).max() <= _ROUNDING[written.tensor_type.name] * np.abs(original).max())
