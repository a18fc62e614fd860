"""Exports a draft as safetensors: in the flat layout of best/, or in the nested one of the speculators library."""

import shutil
from pathlib import Path

import torch

from distill import require, write_json
from distill.checksums import save_weights
from distill.drafters import Traits, saved_traits, vocabulary_maps
from distill.drafters.checkpoint import NESTED, read_tensors, save_flat, weight_files
from distill.drafters.tables import EMBEDDING, MASK, OWN_TABLES, own_tables, read_mask, write_mask
from distill.formats.scaled import gets_scaled_embeddings, rescale
from distill.targets import Pretrained

_DIFFERS = "The export does not read back as the draft that it was made from, so it was dropped."


def write_flat(folder: Path, pretrained: Pretrained, draft: Traits, target: Pretrained) -> None:
    """Write a draft in the flat layout, and check that it reads back the same."""
    if draft.layout is None:
        others = ("config.json", "generation_config.json", "model.safetensors.index.json", *draft.extra_files)
        for path in (*weight_files(pretrained), *filter(None, map(pretrained.file, others))):
            shutil.copyfile(path, folder / path.name)
        require(Pretrained(str(folder)).fingerprint == pretrained.fingerprint, _DIFFERS)
        return
    # Written afresh, since an engine that misses its own field for the taps silently takes others.
    stored, vocabulary = read_tensors(pretrained, target.config.vocab_size)
    fields, tensors = draft.to_flat(draft.rename_tensors(pretrained, stored), vocabulary, target.config)
    own = own_tables(draft.config)
    if gets_scaled_embeddings(draft, target) and MASK not in own:
        tensors = rescale(tensors, target)
        fields[OWN_TABLES] = sorted({*own, EMBEDDING})
        if draft.reduced:  # It stays the last field, since a draft's fingerprint hashes this file.
            fields["draft_vocab_size"] = fields.pop("draft_vocab_size")
    save_flat(folder, draft.config, fields, tensors=tensors, dtype=_stored_dtype(stored))
    _copy_mask(pretrained, folder, draft)
    weights = {name: tensor for name, tensor in tensors.items() if name not in ("d2t", "t2d")}
    _require_same_draft(folder, draft, target, tensors=weights, vocabulary=vocabulary)


def write_speculators(folder: Path, pretrained: Pretrained, draft: Traits, target: Pretrained, depth: int) -> None:
    """Write a draft in the layout of the speculators library, and check that it reads back the same."""
    size = target.config.vocab_size
    local = Path(target.name).expanduser()
    own = draft.to_speculators()
    stored, vocabulary = read_tensors(pretrained, size)
    tensors = {standard_name(name): tensor for name, tensor in draft.rename_tensors(pretrained, stored).items()}
    verifier = str(local.absolute()) if local.is_dir() else target.name
    decoder = {k: v for k, v in draft.config.to_diff_dict().items() if k != "architectures"}
    config = own | {
        "speculators_model_type": draft.family,
        "speculators_config": {
            "algorithm": draft.family,
            "default_proposal_method": "greedy",
            "proposal_methods": [{"proposal_type": "greedy", "speculative_tokens": depth}],
            "verifier": {"name_or_path": verifier, "architectures": target.config.architectures or []},
        },
        "draft_vocab_size": len(vocabulary),
        "dtype": str(_stored_dtype(tensors)).removeprefix("torch."),
        NESTED: decoder | own.get(NESTED, {}),
    }
    write_json(folder / "config.json", config)
    maps = vocabulary_maps(vocabulary, size) if draft.reduced else {}
    save_weights(folder / "model.safetensors", tensors | maps)
    _copy_mask(pretrained, folder, draft)
    _require_same_draft(folder, draft, target, tensors=tensors, vocabulary=vocabulary)


def standard_name(tensor: str) -> str:
    """Translate a tensor's name in the flat layout to transformers' convention, as in `layers.0.mlp.up_proj.weight`."""
    return tensor.replace("midlayer.", "layers.0.")


def _stored_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    """Return the precision of a draft's weights: that of `fc`, which projects the taps, if it has one."""
    return tensors.get("fc.weight", next(iter(tensors.values()))).dtype


def _copy_mask(pretrained: Pretrained, folder: Path, draft: Traits) -> None:
    """Give an export in `folder` the mask vector of the draft that it is made from, if that has one."""
    if MASK not in own_tables(draft.config):
        return
    vector = read_mask(pretrained, draft.layout.mask_token, draft.config.hidden_size)
    if vector is not None:
        write_mask(folder, draft.layout.mask_token, vector)


def _require_same_draft(
    folder: Path, draft: Traits, target: Pretrained, *, tensors: dict[str, torch.Tensor], vocabulary: torch.Tensor
) -> None:
    """Require that the export in `folder` reads back with these traits, tensors and tokens."""
    again = saved_traits(str(folder), target)
    require(again.family == draft.family and again.layout == draft.layout, _DIFFERS)
    unread = dict.fromkeys(("architectures", "dtype", "tie_word_embeddings", OWN_TABLES))
    require(again.config.to_dict() | unread == draft.config.to_dict() | unread, _DIFFERS)
    reread, tokens = read_tensors(Pretrained(str(folder)), target.config.vocab_size)
    require(reread.keys() == tensors.keys() and torch.equal(tokens, vocabulary), _DIFFERS)
    require(all(torch.equal(reread[name], tensor.to(reread[name])) for name, tensor in tensors.items()), _DIFFERS)
