"""Says how a checkpoint is quantised, how transformers is to load it, and refuses what would load wrongly."""

import copy
import re
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import torch

from distill import UserError, first_line, read_json, require

if TYPE_CHECKING:
    from distill.targets.pretrained import Pretrained

_OTHERWISE = "Train on the model that it was made from, and measure in your engine with serve.model set to this one."
_SCALES = re.compile(r"\.(weight_scale\w*|scales|qweight|weight_packed)$|_(scales|scale_inv)$")


def quantisation(source: "Pretrained") -> dict[str, Any]:
    """Return the quantisation settings, which a wrapper's config, its text config or a file of ModelOpt's holds."""
    fields = read_json(source.folder / "config.json")
    found = fields.get("quantization_config") or (fields.get("text_config") or {}).get("quantization_config")
    return found or ({"quant_method": "modelopt"} if source.file("hf_quant_config.json") else {})


def require_readable(source: "Pretrained") -> None:
    """Refuse a quantised checkpoint that transformers cannot load here, or would load without its scales."""
    if not (settings := quantisation(source)):
        return
    from transformers.quantizers.auto import AUTO_QUANTIZATION_CONFIG_MAPPING, AutoHfQuantizer  # Slow to import.

    method = settings.get("quant_method") or ("bitsandbytes" if settings.keys() & {"load_in_4bit"} else "no method")
    fault = f"{source.name} is quantised with {method}"
    is_known = method == "bitsandbytes" or method in AUTO_QUANTIZATION_CONFIG_MAPPING
    require(is_known, f"{fault}, which transformers would load without its scales. {_OTHERWISE}")
    require(method != "nvfp4", f"{fault}, which transformers applies while loading, and cannot read. {_OTHERWISE}")
    try:
        quantiser = AutoHfQuantizer.from_config(_dequantising(settings), pre_quantized=True)
        quantiser.validate_environment(device_map=None, weights_only=True)
    except (ImportError, RuntimeError, ValueError, TypeError, NotImplementedError) as error:
        raise UserError(f"{fault}, which transformers cannot load here: {first_line(error)}") from error


def for_loading(config: Any, settings: dict[str, Any], device: torch.device | str) -> Any:
    """Return a copy of a config with these quantisation settings. A CPU has no kernels for them, so it dequantises."""
    config = copy.deepcopy(config)
    if settings:
        config.quantization_config = _dequantising(settings) if torch.device(device).type == "cpu" else dict(settings)
    return config


def _dequantising(settings: dict[str, Any]) -> dict[str, Any]:
    return copy.deepcopy(settings) | {"dequantize": True}  # A method that cannot dequantise ignores it.


def require_scales_used(name: str, unused: Iterable[str], model: Any) -> None:
    """Refuse a model that was loaded without the scales of some of its own modules, whatever its config says."""
    modules = {module for module, _ in model.named_modules()}
    lost = sorted(key for key in unused if _SCALES.search(key) and key.rpartition(".")[0] in modules)
    fault = f"{name} is quantised, and transformers has loaded it without its scales, such as {lost[:1]}."
    require(not lost, f"{fault} {_OTHERWISE}")
