"""Quantises a tiny checkpoint in place, and writes beside it the plain one that holds exactly the same values."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file

from tests import tiny

_FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def _rewritten(folder, exact, settings, convert):
    shutil.copytree(folder, exact)
    stored = {}
    plain = load_file(folder / "model.safetensors")
    for name, tensor in list(plain.items()):
        parts, plain[name] = convert(name, tensor) or ({name: tensor}, tensor)
        stored |= parts
    for place, tensors in ((folder, stored), (exact, plain)):
        save_file({name: x.contiguous() for name, x in tensors.items()}, place / "model.safetensors", {"format": "pt"})
    config = tiny.read(folder / "config.json") | {"quantization_config": settings}
    (folder / "config.json").write_text(json.dumps(config))
    return exact


def _is_wide(name):
    return name.endswith("_proj.weight")


def as_fp8(folder, exact):
    def convert(name, weight):
        if _is_wide(name):
            scales = 2.0 ** torch.randint(-8, -4, [size // 16 for size in weight.shape])
            spread = torch.kron(scales, torch.ones(16, 16))
            small = (weight / spread).to(torch.float8_e4m3fn)
            return {name: small, f"{name}_scale_inv": scales}, small.float() * spread
        return None

    return _rewritten(folder, exact, {"quant_method": "fp8", "weight_block_size": [16, 16]}, convert)


def as_mxfp4(folder, exact):
    def convert(name, weight):
        if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
            experts, inputs, outputs = weight.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            powers = torch.randint(-6, -3, codes.shape[:-1])
            blocks = (codes[..., ::2] | codes[..., 1::2] << 4).byte()
            values = (_FP4[codes] * 2.0 ** powers[..., None]).flatten(2).mT
            return {f"{name}_blocks": blocks, f"{name}_scales": (powers + 127).byte()}, values
        return None

    return _rewritten(folder, exact, {"quant_method": "mxfp4"}, convert)


def _nibbles(codes):
    return sum(codes[..., place::8] << 4 * place for place in range(8)).int()


def as_compressed(folder, exact):
    def convert(name, weight):
        if _is_wide(name):
            scales = 2.0 ** torch.randint(-5, -3, (len(weight), weight.shape[1] // 16))
            codes = (weight / scales.repeat_interleave(16, 1)).round().clamp(-8, 7)
            parts = {"packed": _nibbles(codes.long() + 8), "scale": scales, "shape": torch.tensor(weight.shape)}
            return {f"{name}_{key}": x for key, x in parts.items()}, codes * scales.repeat_interleave(16, 1)
        return None

    weights = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16}
    settings = {"quant_method": "compressed-tensors", "format": "pack-quantized", "quantization_status": "compressed"}
    settings |= {"config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}}, "ignore": ["lm_head"]}
    return _rewritten(folder, exact, settings, convert)


def as_awq(folder, exact):
    def packed(codes):
        return _nibbles(codes.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))

    def convert(name, weight):
        if _is_wide(name):
            scales = 2.0 ** torch.randint(-5, -3, (weight.shape[1] // 32, len(weight)))
            zeros = torch.randint(6, 10, scales.shape)
            stem = name.removesuffix("weight")
            spread = scales.repeat_interleave(32, 0)
            offsets = zeros.repeat_interleave(32, 0)
            codes = (weight.T / spread + offsets).round().clamp(0, 15).long()
            parts = {"qweight": packed(codes), "qzeros": packed(zeros), "scales": scales.half()}
            return {stem + key: x for key, x in parts.items()}, ((codes - offsets) * spread).T
        return None

    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
    return _rewritten(folder, exact, settings, convert)
