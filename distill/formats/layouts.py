"""Exports a draft as safetensors: in the flat layout of best/, or in the nested one of the speculators library."""

import shutil
from pathlib import Path

import torch

from distill import require, write_json
from distill.checksums import save_weights
from distill.drafters import Traits, saved_traits, vocabulary_maps
from distill.drafters.checkpoint import NESTED, read_tensors, save_flat, weight_files
from distill.drafters.tables import OWN_TABLES, copy_mask
from distill.targets import Pretrained

DIFFERS = "The export does not read back as the draft that it was made from, so it was dropped."


def write_native(folder: Path, pretrained: Pretrained, draft: Traits, target: Pretrained) -> None:
    """Write a draft in the flat layout, and check that it reads back the same."""
    if draft.layout is None:
        others = ("config.json", "generation_config.json", "model.safetensors.index.json", *draft.extra_files)
        for path in (*weight_files(pretrained), *filter(None, map(pretrained.file, others))):
            shutil.copyfile(path, folder / path.name)
        require(Pretrained(str(folder)).fingerprint == pretrained.fingerprint, DIFFERS)
        return
    # Written afresh, since an engine that misses its own field for the taps silently takes others.
    stored, vocabulary = read_tensors(pretrained, target.config.vocab_size)
    fields, tensors = draft.flat_checkpoint(stored, vocabulary, target)
    save_flat(folder, draft.config, fields, tensors, stored_dtype(stored))
    copy_mask(pretrained, folder, draft)
    require_reads_back(folder, draft, target, {k: v for k, v in tensors.items() if k not in ("d2t", "t2d")}, vocabulary)


def stored_dtype(tensors: dict[str, torch.Tensor]) -> torch.dtype:
    """Return the precision of a draft's weights: that of `fc`, which projects the taps, if it has one."""
    return tensors.get("fc.weight", next(iter(tensors.values()))).dtype


def require_reads_back(
    folder: Path, draft: Traits, target: Pretrained, tensors: dict[str, torch.Tensor], vocabulary: torch.Tensor
) -> None:
    again = saved_traits(str(folder), target)
    reread, tokens = read_tensors(Pretrained(str(folder)), target.config.vocab_size)
    unread = dict.fromkeys(("architectures", "dtype", "tie_word_embeddings", OWN_TABLES))
    first, second = ((each.family, each.layout, each.config.to_dict() | unread) for each in (draft, again))
    require(first == second and reread.keys() == tensors.keys() and torch.equal(tokens, vocabulary), DIFFERS)
    require(all(torch.equal(reread[name], tensor.to(reread[name])) for name, tensor in tensors.items()), DIFFERS)


def write_speculators(folder: Path, pretrained: Pretrained, draft: Traits, target: Pretrained, depth: int) -> None:
    size = target.config.vocab_size
    local = Path(target.name).expanduser()
    own = draft.speculators_fields()
    stored, vocabulary = read_tensors(pretrained, size)
    tensors = {draft.standard_name(name): tensor for name, tensor in stored.items()}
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
        "dtype": str(stored_dtype(tensors)).removeprefix("torch."),
        NESTED: decoder | own.get(NESTED, {}),
    }
    write_json(folder / "config.json", config)
    maps = vocabulary_maps(vocabulary, size) if draft.reduced else {}
    save_weights(folder / "model.safetensors", tensors | maps)
    copy_mask(pretrained, folder, draft)
    require_reads_back(folder, draft, target, tensors, vocabulary)
