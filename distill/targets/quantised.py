"""Says how transformers is to load a quantised checkpoint, and refuses what would load wrongly."""

import copy
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.utils import is_gptqmodel_available

from distill import UserError, first_line, require

_OTHERWISE = "Train on the model that it was made from, and measure in your engine with serve.model set to this one."
_DEQUANTISED_WITHOUT_HUB = "fp8", "mxfp8", "mxfp4"  # On a GPU, transformers runs these on kernels from the Hub.
_REFUSED_WITHOUT_HUB = ("eetq",)  # Likewise, but it cannot dequantise them.
_AWQ_ORDER = 0, 4, 1, 5, 2, 6, 3, 7  # Which four bits of an integer hold each of its eight outputs.
_SCALES = re.compile(r"\.(weight_scale\w*|scales|qweight|weight_packed)$|_(scales|scale_inv)$")


def require_readable(name: str, settings: dict[str, Any]) -> None:
    """Refuse a checkpoint with these settings if transformers cannot load it here, or would leave out its scales."""
    if not settings or is_unpacked_here(settings, "cpu"):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer  # Slow to import.

    method = settings.get("quant_method") or ("bitsandbytes" if settings.keys() & {"load_in_4bit"} else "no method")
    fault = f"{name} is quantised with {method}"
    is_known = method == "bitsandbytes" or method in AUTO_QUANTIZATION_CONFIG_MAPPING
    require(is_known, f"{fault}, which transformers would load without its scales. {_OTHERWISE}")
    require(method != "nvfp4", f"{fault}, which transformers applies while loading, and cannot read. {_OTHERWISE}")
    try:
        quantiser = AutoHfQuantizer.from_config(_dequantising_settings(settings), pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except (ImportError, RuntimeError, ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"{fault}, which transformers cannot load here: {first_line(error)}") from error


def is_unpacked_here(settings: dict[str, Any], device: torch.device | str) -> bool:
    """Return whether these are AWQ weights for `unpack_awq`. transformers only runs them on gptqmodel's kernels."""
    form = str(settings.get("version") or settings.get("format") or "gemm").lower()
    is_awq = (settings.get("quant_method"), settings.get("bits", 4), form) == ("awq", 4, "gemm")
    return is_awq and (torch.device(device).type == "cpu" or not is_gptqmodel_available())


def unpack_awq(paths: Iterable[Path], dtype: torch.dtype | None) -> dict[str, Tensor]:
    """Read an AWQ checkpoint's tensors, with each packed linear layer turned into plain weights."""

    def codes(packed: Tensor) -> Tensor:
        return (packed[..., None] >> 4 * torch.tensor(_AWQ_ORDER, dtype=torch.int32) & 15).flatten(1)

    tensors = {name: tensor for path in paths for name, tensor in load_file(path).items()}
    for layer in [name.removesuffix("qweight") for name in tensors if name.endswith(".qweight")]:
        weight, zeros, scales = (tensors.pop(layer + part) for part in ("qweight", "qzeros", "scales"))
        groups = codes(weight).unflatten(0, (len(scales), -1)) - codes(zeros)[:, None]
        plain = (groups * scales[:, None].float()).flatten(0, 1).T
        tensors[f"{layer}weight"] = plain.to(dtype or scales.dtype).contiguous()
    return tensors


def stays_quantised_on_hub_kernels(settings: dict[str, Any]) -> bool:
    """Return whether a GPU keeps these weights quantised with the Hub's kernels, and dequantises them without."""
    return settings.get("quant_method") in _DEQUANTISED_WITHOUT_HUB


def is_dequantised(settings: dict[str, Any], device: torch.device | str, hub_kernels: bool = False) -> bool:
    """Return whether the loaded weights take the memory of plain ones, as those of an unquantised model do."""
    if not settings or torch.device(device).type == "cpu" or is_unpacked_here(settings, device):
        return True
    if settings.get("quant_method") == "compressed-tensors":  # Its first pass unpacks them for good.
        return True
    return stays_quantised_on_hub_kernels(settings) and not hub_kernels


def loading_config(config: Any, settings: dict[str, Any], device: torch.device | str, *, hub_kernels: bool) -> Any:
    """Return a copy of a config with these quantisation settings, which dequantises where no kernels run them."""
    method = settings.get("quant_method")
    fault = f"Weights that are quantised with {method} need kernels from the Hub."
    require(hub_kernels or method not in _REFUSED_WITHOUT_HUB, f"{fault} Set runtime.hub_kernels=true on a GPU.")
    config = copy.deepcopy(config)
    if is_unpacked_here(settings, device):
        for each in (config, config.get_text_config()):
            vars(each).pop("quantization_config", None)
    elif settings:
        lacks_hub = stays_quantised_on_hub_kernels(settings) and not hub_kernels
        lacks_kernels = lacks_hub or torch.device(device).type == "cpu"
        config.quantization_config = _dequantising_settings(settings) if lacks_kernels else dict(settings)
    return config


def _dequantising_settings(settings: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy(settings) | {"dequantize": True}  # A method that cannot dequantise ignores it.


def require_scales_used(name: str, unused: Iterable[str], model: Any) -> None:
    """Refuse a model that was loaded without the scales of some of its own modules, whatever its config says."""
    modules = {module for module, _ in model.named_modules()}
    lost = sorted(key for key in unused if _SCALES.search(key) and key.rpartition(".")[0] in modules)
    fault = f"{name} is quantised, and transformers has loaded it without its scales, such as {lost[:1]}."
    require(not lost, f"{fault} {_OTHERWISE}")
