"""Rewrites a DSpark for a target whose embedding module scales its output, since SGLang gives DSpark that output.

Each layer reads its input through a norm. So a draft computes the same from embeddings that are larger by some factor,
if what its layers add to them is larger by that factor too. The other engines take the scaled table from the draft.
"""

import re

from torch import Tensor

from distill.drafters.tables import EMBEDDING, is_copy
from distill.drafters.traits import Traits
from distill.formats.merged import load_embedding
from distill.targets import Pretrained

_TABLE = f"{EMBEDDING}.weight"
_ADDED = re.compile(r"layers\.\d+\.(self_attn\.o_proj|mlp\.down_proj)\.")


def gets_scaled_embeddings(draft: Traits, target: Pretrained) -> bool:
    """Return whether SGLang gives this draft the target's scaled embeddings. For DFlash, it undoes the scale."""
    return draft.family == "dspark" and target.config.model_type == "gemma4_text"


def rescale(tensors: dict[str, Tensor], target: Pretrained) -> dict[str, Tensor]:
    """Return the tensors of the same draft on scaled embeddings. One with a table of its own stays as it is."""
    table = load_embedding(target)
    if _TABLE in tensors and not is_copy(tensors[_TABLE], table):
        return tensors
    scaled = {name: tensor for name, tensor in tensors.items() if _ADDED.match(name)} | {_TABLE: table}
    return tensors | {name: target.config.hidden_size**0.5 * tensor.float() for name, tensor in scaled.items()}
