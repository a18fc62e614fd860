"""Tells a draft's own token tables from its copies of the target's, and reads and writes its own mask vector.

A draft's config lists under `own_tables` those that it does not share with its target.
"""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from distill import read_json, require
from distill.targets import Pretrained

EMBEDDING = "embed_tokens"
HEAD = "lm_head"
MASK = "mask_embedding"  # One vector, which stands in for the mask token's row of the embedding.
TABLES = (EMBEDDING, HEAD, MASK)
OWN_TABLES = "own_tables"
MASK_FILE = f"{MASK}.pt"
ORIGIN_FILE = "draftsmith.json"
_ROUNDING = 2**-7  # Twice the relative error of bf16.
_ROWS = 4096  # Compared at a time, since a table may take gigabytes.


def own_tables(config: Any) -> list[str]:
    return list(getattr(config, OWN_TABLES, ()))


def mark_own_tables(config: Any, tables: Iterable[str]) -> None:
    """List a draft's own tables in its config. The config of a draft with none has no such key."""
    vars(config).pop(OWN_TABLES, None)
    if listed := sorted(set(tables)):
        setattr(config, OWN_TABLES, listed)


def is_copy(table: Tensor, original: Tensor) -> bool:
    """Return whether two tables differ by no more than saving in another precision explains."""
    pairs = zip(table.split(_ROWS), original.split(_ROWS), strict=True)
    return all(torch.allclose(ours.float(), theirs.float(), rtol=_ROUNDING, atol=1e-6) for ours, theirs in pairs)


def trained_for_other_weights(pretrained: Pretrained, target: Pretrained) -> bool:
    """Return whether Draftsmith trained a draft for another target, whose tables it then holds copies of."""
    origin = pretrained.file(ORIGIN_FILE)
    return origin is not None and read_json(origin).get("fingerprint") != target.fingerprint


def read_pickle(path: Path) -> Any:
    """Return a torch.save file's content, or None if it is damaged or holds code. `weights_only` runs none of it."""
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, LookupError):
        return None


def read_mask(pretrained: Pretrained, token: int, size: int) -> Tensor | None:
    """Return the vector [size] that a draft has learnt for its mask `token`, or None if it has none."""
    path = pretrained.file(MASK_FILE)
    if path is None:
        return None
    saved = read_pickle(path)
    fields = saved if isinstance(saved, dict) else {"embedding": saved}  # vLLM takes a bare tensor too.
    vector = fields.get("embedding")
    is_whole = isinstance(vector, Tensor) and vector.numel() == size and not fields.get("per_position")
    require(is_whole, f"{path} does not hold one vector of {size} values. Copy or download it again.")
    named = int(fields.get("mask_token_id", token))
    require(named == token, f"{path} is for the mask token {named}, and the config.json beside it names {token}.")
    return fields["embedding"].detach().flatten()


def write_mask(folder: Path, token: int, vector: Tensor) -> None:
    """Save a mask vector in the one form that all engines read."""
    torch.save({"mask_token_id": token, "embedding": vector.to("cpu", copy=True)}, folder / MASK_FILE)
