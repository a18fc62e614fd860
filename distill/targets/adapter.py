"""Merges a peft adapter into a loaded model, and finds the vocabulary that the adapter was trained with.

A merged adapter works in every engine with every family, at no cost per pass.
"""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from distill import require
from distill.targets.tables import untied

ADAPTER_WEIGHTS = "adapter_model.safetensors"
_TABLE = r".*\.(embed_tokens|embed_in|embed_out|embeddings|word_embeddings|wte|lm_head)"
# The tensors whose shape shows the size of the vocabulary, each with the axis that counts the tokens.
_TOKEN_AXES = {
    rf"{_TABLE}(\.token_adapter)?(\.base_layer)?\.weight": 0,
    rf"{_TABLE}\.lora_embedding_A": 1,
    r".*\.(embed_out|lm_head)\.lora_B\.weight": 0,
}
# Beside a resized table, peft saves copies that it never reads: of a table trained in full, and of a tied one's rows.
_SPARE_COPY = re.compile(rf"{_TABLE}\.((original_module|modules_to_save)\.\w+|token_adapter\.trainable_tokens_delta)")


def adapted_vocab_size(weights: Path) -> int | None:
    """Return the number of tokens in the tables that an adapter's file holds or adapts, or None if it has none."""
    with safe_open(weights, "pt") as file:
        for name in sorted(file.keys()):
            for pattern, axis in _TOKEN_AXES.items():
                if re.fullmatch(pattern, name):
                    return file.get_slice(name).get_shape()[axis]
    return None


def merge_adapter(model: Any, folder: Path, text_model: Any = None) -> None:
    """Merge the adapter in `folder` into the model, and refuse one with tensors that have no place there.

    Give the `text_model` of a vision-language model if the adapter was trained on that alone.
    """
    from peft import PeftConfig, PeftModel  # Slow to import.

    config = PeftConfig.from_pretrained(str(folder))
    embedding = model.get_input_embeddings()
    head = model.get_output_embeddings()
    host = model
    if text_model is not None:  # The same modules, under the names that they have in a causal LM.
        host = torch.nn.ModuleDict({"model": text_model, "lm_head": head})
        host.config = text_model.config
        config.task_type = None
    adapted = PeftModel.from_pretrained(host, str(folder), config=config)
    # Only this call reports the tensors that peft leaves out.
    renamed = getattr(host, "_checkpoint_conversion_mapping", None)
    left_out = adapted.load_adapter(str(folder), "default", key_mapping=renamed).unexpected_keys
    unused = [name for name in left_out if not _SPARE_COPY.fullmatch(name)]
    require(not unused, f"The adapter in {folder} does not fit its base model, which has no place for {unused[:2]}.")
    # Untied only after loading, since a saved base table is that of both. An update belongs to one alone.
    with untied(model, embedding, head):
        adapted.merge_and_unload()
        if text_model is not None:
            model.set_output_embeddings(host.lm_head)
    model.requires_grad_(True)  # As it was loaded. peft freezes it, and a draft that is cut from it has to learn.
