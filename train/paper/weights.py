"""Counts the bytes of a target's weights from its modules, as they are stored and as our loop holds them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from distill.targets import Target

_BITS = {"mxfp4": 4, "nvfp4": 4, "awq": 4, "gptq": 4}  # Of the methods whose settings need not say. Others have 8.
_SCALE_BITS = 0.25  # For each weight of fewer than 8 bits, which shares a scale with some dozens of others.
_SKIPPED = "modules_to_not_convert", "ignore", "ignored_layers", "llm_int8_skip_modules", "exclude_modules"


@dataclass(frozen=True)
class WeightBytes:
    ends: int  # The embedding and the head.
    plain: int  # The layers, in the runtime's precision.
    stored: int  # The layers, as the checkpoint has them.


def count_weights(target: Target, quantisation: Mapping[str, Any]) -> WeightBytes:
    """Count a target that was built with plain weights, and whose checkpoint has these quantisation settings."""
    tables = {id(each): each for each in (target.embedding.weight, target.head_weight)}
    layers = {name: each for name, each in target.decoder.named_parameters() if id(each) not in tables}
    skipped = [_pattern(name) for key in _SKIPPED for name in quantisation.get(key) or ()]
    bits = _bits(quantisation)
    stored = 0.0
    for name, weight in layers.items():
        is_matrix = weight.ndim >= 2 and not name.endswith("bias")
        is_quantised = quantisation and is_matrix and not any(each.search(f"model.{name}") for each in skipped)
        stored += weight.numel() * (bits if is_quantised else 16) / 8
    return WeightBytes(
        ends=sum(each.nbytes for each in tables.values()),
        plain=sum(each.nbytes for each in layers.values()),
        stored=round(stored),
    )


def _bits(settings: Mapping[str, Any]) -> float:
    groups = (settings.get("config_groups") or {}).values()
    stated = [(group.get("weights") or {}).get("num_bits") for group in groups if isinstance(group, dict)]
    has_four = settings.get("load_in_4bit") or "4" in str(settings.get("quant_algo") or "")
    usual = 4 if has_four else _BITS.get(str(settings.get("quant_method")), 8)
    bits = settings.get("bits") or max(filter(None, stated), default=usual)
    return bits + _SCALE_BITS if bits < 8 else bits


def _pattern(name: str) -> re.Pattern[str]:
    """Compile an entry of a list of modules, which is a regular expression after `re:`, or a name with wildcards."""
    if name.startswith("re:"):
        return re.compile(name.removeprefix("re:").removesuffix("$") + r"(\.|$)")
    own = name.replace("language_model.", "")  # The text decoder does not know its place in a wrapper.
    return re.compile(r"(^|\.)" + re.escape(own).replace(r"\*", ".*") + r"(\.|$)")
