"""Chooses the kernels that a target's layers run on a GPU: how its experts multiply, and whether the Hub gives any."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from distill import UserError, first_line, log
from distill.runtime import Runtime, needing_memory
from distill.targets.pretrained import Pretrained
from distill.targets.quantised import stays_quantised_on_hub_kernels

WITHOUT_HUB = "Unset runtime.hub_kernels to run on torch's own kernels."
_WITH_HUB = "runtime.hub_kernels=true, which runs code from the Hub,"
_RECURRENT_LAYERS = {"linear_attention", "mamba", "hybrid"}
_RECURRENT_PACKAGES = "fla", "mamba_ssm"  # transformers uses them if they are installed.
_GROUPED_CAPABILITIES = 9, 10  # Hopper, and Blackwell for data centres.


def choose_experts(decoder: Any, runtime: Runtime) -> None:
    """Have a mixture of experts that runs under CUDA graphs read each chosen expert once, where the device can.

    For a few tokens transformers copies each token's experts instead, to save launches, which a graph does not pay.
    On other devices and in fp32 a grouped product waits for the device, so transformers' choice for each pass stands.
    """
    if runtime.device.type != "cuda" or runtime.dtype != torch.bfloat16:
        return
    is_undecided = getattr(decoder.config, "_experts_implementation", None) == "auto"
    if is_undecided and torch.cuda.get_device_capability(runtime.device)[0] in _GROUPED_CAPABILITIES:
        decoder.set_experts_implementation("grouped_mm")


def fetch_hub_kernels(model: Any, name: str) -> None:
    """Put a model's layers on the kernels that the Hub has for them, such as FLA's for a hybrid."""
    try:
        model.set_use_kernels(True)
    except Exception as error:  # The client's errors share no base with those of its transport, or of a kernel's code.
        raise UserError(f"Cannot get the Hub's kernels for {name}: {first_line(error)}\n{WITHOUT_HUB}") from error


@contextmanager
def suggesting_hub_kernels(pretrained: Pretrained, runtime: Runtime) -> Iterator[None]:
    """Tell a user who loads a target on a GPU in this block what the Hub's kernels would save in time or memory."""
    goes_without = runtime.device.type == "cuda" and not runtime.hub_kernels
    is_recurrent = _RECURRENT_LAYERS.intersection(getattr(pretrained.config, "layer_types", None) or ())
    if goes_without and is_recurrent and not any(map(find_spec, _RECURRENT_PACKAGES)):
        log.info("%s has recurrent layers, which run slowly. %s is faster.", pretrained.name, _WITH_HUB)
    dequantises = goes_without and stays_quantised_on_hub_kernels(pretrained.quantisation)
    fix = f"{_WITH_HUB} keeps its weights quantised."
    if dequantises:
        log.info("%s is dequantised as it loads. %s", pretrained.name, fix)
    with needing_memory("while dequantising the target", fix) if dequantises else nullcontext():
        yield
