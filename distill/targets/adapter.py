"""Merges a peft adapter into a loaded model."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel

from distill import require


def merge_adapter(model: Any, folder: Path, text_model: Any = None) -> None:
    """Merge the adapter in `folder` into the model, and refuse one with tensors that have no place there.

    Give the `text_model` of a vision-language model if the adapter was trained on that alone.
    """
    config, host = PeftConfig.from_pretrained(str(folder)), model
    if text_model is not None:  # The same modules, under the names that they have in a causal LM.
        host = torch.nn.ModuleDict({"model": text_model, "lm_head": model.get_output_embeddings()})
        host.config, config.task_type = text_model.config, None
    adapted = PeftModel.from_pretrained(host, str(folder), config=config)
    # Only this call reports the tensors that peft leaves out.
    renamed = getattr(host, "_checkpoint_conversion_mapping", None)
    unused = adapted.load_adapter(str(folder), "default", key_mapping=renamed).unexpected_keys
    require(not unused, f"The adapter in {folder} does not fit its base model, which has no place for {unused[:2]}.")
    adapted.merge_and_unload()
    if text_model is not None:
        model.set_output_embeddings(host.lm_head)
