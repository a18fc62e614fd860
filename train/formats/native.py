"""The flat layout of best/, also for a draft that came in another."""

import shutil
from pathlib import Path

import torch

from distill.checkpoint import read_tensors, save_flat, weight_files
from distill.drafters.eagle3_config import Eagle3Layout
from distill.drafters.lm import VOCABULARY_FILE
from distill.drafters.saved import Traits, saved_traits
from distill.errors import require
from distill.pretrained import Pretrained
from distill.vocab import vocabulary_maps

DIFFERS = "The export does not read back as the draft that it was made from, so it was dropped."


def write_native(folder: Path, source: Pretrained, draft: Traits, target: Pretrained) -> None:
    layout, size = draft.layout, target.config.vocab_size
    if layout is None:
        others = ("config.json", "generation_config.json", "model.safetensors.index.json", VOCABULARY_FILE)
        for path in (*weight_files(source), *filter(None, map(source.file, others))):
            shutil.copyfile(path, folder / path.name)
        require(Pretrained(str(folder)).fingerprint == source.fingerprint, DIFFERS)
        return
    # Written afresh, since an engine that misses its own field for the taps silently takes others.
    tensors, vocabulary = read_tensors(source, size)
    if isinstance(layout, Eagle3Layout):
        fields = layout.fields(draft.config.model_type)
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    else:
        fields = layout.fields(target.config.num_hidden_layers)
    maps = vocabulary_maps(vocabulary, size) if draft.reduced or draft.family == "eagle3" else {}
    fields |= {"draft_vocab_size": len(vocabulary)} if maps else {}
    save_flat(folder, draft.config, fields, tensors | maps, tensors["fc.weight"].dtype)
    require_reads_back(folder, draft, target, tensors, vocabulary)


def require_reads_back(
    folder: Path, draft: Traits, target: Pretrained, tensors: dict[str, torch.Tensor], vocabulary: torch.Tensor
) -> None:
    again = saved_traits(str(folder), target)
    reread, tokens = read_tensors(Pretrained(str(folder)), target.config.vocab_size)
    unread = dict.fromkeys(("architectures", "dtype", "tie_word_embeddings"))
    first, second = ((each.family, each.layout, each.config.to_dict() | unread) for each in (draft, again))
    require(first == second and reread.keys() == tensors.keys() and torch.equal(tokens, vocabulary), DIFFERS)
    require(all(torch.equal(reread[name], tensor.to(reread[name])) for name, tensor in tensors.items()), DIFFERS)
