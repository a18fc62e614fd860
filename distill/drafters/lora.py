"""LoRA on any family, through peft."""

from typing import Any

from torch import nn


def add_lora(module: nn.Module, rank: int, layers: list[str]) -> None:
    """Adapt the named linear layers in place, and freeze all else."""
    from peft import LoraConfig, inject_adapter_in_model  # Slow to import.

    holder = nn.ModuleDict({"draft": module})  # peft takes anything with a `config` for a transformers model.
    inject_adapter_in_model(LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=layers), holder)


def merge_lora(module: Any) -> None:
    """Fold any adapters into their layers, in place."""
    for name, child in list(module.named_children()):
        if hasattr(child, "lora_A"):
            child.merge()
            setattr(module, name, child.get_base_layer())
        else:
            merge_lora(child)
