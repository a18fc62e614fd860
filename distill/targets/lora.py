"""Opens the LoRA adapters of `target.adapters`, and runs them unmerged on one base, as an engine does."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from safetensors import safe_open
from torch import Tensor

from distill import UserError, digest, file_digest, first_line, read_json, require
from distill.targets.adapter import ADAPTER_WEIGHTS
from distill.targets.pretrained import Pretrained

_CONFIG = "adapter_config.json"
# One draft has one embedding and one head, so an adapter may change only the layers between them.
_IN_LAYER = re.compile(r"base_model\.model\.(.*\.\d+\..*)\.lora_([AB])\.weight")
_UNSERVED = ("use_dora", "alora_invocation_tokens", "rank_pattern", "alpha_pattern", "layer_replication")
_ALONE = "Train a draft for it alone, with it as target.model."


@dataclass(frozen=True)
class Adapter:
    """Names one adapter, and reads its files when they are asked for."""

    name: str
    source: Pretrained

    @cached_property
    def folder(self) -> Path:
        weights = self.source.file(_CONFIG) and self.source.file(ADAPTER_WEIGHTS)
        if not weights:
            raise UserError(f"{self._label} must hold {_CONFIG} and {ADAPTER_WEIGHTS}.")
        return weights.parent

    @cached_property
    def config(self) -> dict[str, Any]:
        """Return peft's settings, and refuse an adapter that is no plain LoRA of the layers."""
        config = read_json(self.folder / _CONFIG)
        require(config.get("peft_type") == "LORA", f"{self._label} is no LoRA. {_ALONE}")
        unserved = ", ".join(filter(config.get, _UNSERVED))
        require(not unserved, f"{self._label} has {unserved}, which engines do not serve beside others. {_ALONE}")
        with self.source.reading(), safe_open(self.folder / ADAPTER_WEIGHTS, "pt") as file:
            others = [name for name in sorted(file.keys()) if not _IN_LAYER.fullmatch(name)]
        require(not others, f"{self._label} changes more than the layers' matrices, such as {others[:1]}. {_ALONE}")
        return config

    @property
    def rank(self) -> int:
        return self.config["r"]

    @cached_property
    def fingerprint(self) -> str:
        return digest([self.scale, file_digest(self.folder / ADAPTER_WEIGHTS)])

    @property
    def scale(self) -> float:
        return self.config["lora_alpha"] / (math.sqrt(self.rank) if self.config.get("use_rslora") else self.rank)

    @property
    def place(self) -> str:
        """Return its absolute path, or its hub id."""
        local = Path(self.source.name).expanduser()
        return str(local.absolute()) if local.is_dir() else self.source.name

    def factors(self) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each tensor with the name of the module that it adapts, and the letter A or B."""
        with safe_open(self.folder / ADAPTER_WEIGHTS, "pt") as file:
            for match in filter(None, map(_IN_LAYER.fullmatch, sorted(file.keys()))):
                yield match[1], match[2], file.get_tensor(match[0])

    @property
    def _label(self) -> str:
        return f"The adapter {self.name} ({self.source.name})"


def adapters_of(target: Pretrained) -> dict[str, Adapter]:
    """Return the adapters that are served on a target, by name."""
    bare = replace(target, revision=None, adapters={})
    return {name: Adapter(name, replace(bare, name=place)) for name, place in target.adapters.items()}


def add_adapters(model: Any, target: Pretrained) -> None:
    """Load all of a target's adapters into its model, with none of them switched on."""
    if not target.adapters:
        return
    from peft import PeftConfig, PeftModel  # Slow to import.

    wrapped = None
    for number, adapter in enumerate(adapters_of(target).values()):
        fault = f"The adapter {adapter.name} does not fit {target.name}"
        slot = _slot(number)
        try:
            config = replace(PeftConfig.from_pretrained(str(adapter.folder)), init_lora_weights=True)
            if wrapped is None:
                wrapped = PeftModel(model, config, slot, autocast_adapter_dtype=False)
            else:
                wrapped.add_adapter(slot, config, autocast_adapter_dtype=False)
            report = wrapped.load_adapter(str(adapter.folder), slot, autocast_adapter_dtype=False)
        except (RuntimeError, ValueError) as error:
            raise UserError(f"{fault}: {first_line(error)}") from error
        unmatched = [*report.unexpected_keys, *report.missing_keys]
        require(not unmatched, f"{fault}: only one of them has {unmatched[:1]}.")
    model.eval()
    Switch(model, target).select(None)


def _slot(number: int) -> str:
    """Return peft's name for an adapter. A user's name may be none that a module can have."""
    return f"adapter_{number}_"


class Switch:
    """Switches a model to one of its adapters, or to none."""

    def __init__(self, model: Any, target: Pretrained) -> None:
        self._slots = {name: _slot(number) for number, name in enumerate(target.adapters)}
        self._layers = [module for module in model.modules() if hasattr(module, "lora_A")] if self._slots else []
        self.active: str | None = ""  # Not known yet.

    def select(self, name: str | None) -> None:
        if name == self.active:
            return
        require(name is None or name in self._slots, f"A prompt is for the adapter {name}. Add it to target.adapters.")
        for layer in self._layers:
            layer.set_adapter([self._slots[name]] if name else [], inference_mode=True)
        self.active = name
