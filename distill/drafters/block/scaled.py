"""Rewrites a DSpark for a target whose embedding module scales its output, since SGLang gives DSpark that output.

Each layer reads its input through a norm. So a draft computes the same from embeddings that are larger by some factor,
if what its layers add to them is larger by that factor too. The other engines take the scaled table from the draft.
"""

import re

import torch
from torch import Tensor

from distill.drafters.tables import EMBEDDING, is_copy
from distill.targets import Pretrained
from distill.targets.ends import load_ends

_TABLE = f"{EMBEDDING}.weight"
_ADDED = re.compile(r"layers\.\d+\.(self_attn\.o_proj|mlp\.down_proj)\.")


def is_scaled(target: Pretrained) -> bool:
    """Return whether a target is one that SGLang lets DSpark tap, and whose embeddings are scaled."""
    return bool(target.config.model_type == "gemma4_text")


def for_scaled_embeddings(tensors: dict[str, Tensor], target: Pretrained) -> dict[str, Tensor] | None:
    """Return the tensors of the same draft on scaled embeddings, or None if it has a table of its own."""
    if target.base:
        embedding = target.load().get_input_embeddings()
    else:
        embedding = load_ends(target, torch.float32, torch.device("cpu"))[0]
    table = embedding.weight.detach()
    if _TABLE in tensors and not is_copy(tensors[_TABLE], table):
        return None
    scaled = {name: tensor for name, tensor in tensors.items() if _ADDED.match(name)} | {_TABLE: table}
    return tensors | {name: target.config.hidden_size**0.5 * tensor.float() for name, tensor in scaled.items()}
