"""Merges an adapter into its base model. Engines then serve it with any draft, and at the base model's speed."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from distill import log
from distill.targets import Pretrained
from distill.targets.partial import load_ends

MERGED = "target"  # Its folder in an export.


def write_merged(folder: Path, adapter: Pretrained) -> None:
    """Save the merged model in its base model's precision, with the adapter's tokenizer and stop tokens."""
    log.info("Merging the adapter %s into its base model.", adapter.name)
    model = adapter.load(whole=True)
    model.generation_config.eos_token_id = sorted(adapter.stop_tokens)
    model.save_pretrained(folder)
    adapter.copy_tokenizer(folder)
    adapter.copy_processor(folder)


@contextmanager
def merged_copy(model: Pretrained, scratch: Path) -> Iterator[Pretrained]:
    """Yield `model`, or if it is an adapter, a merged copy that lasts for the block in the folder `scratch`."""
    if not model.base:
        yield model
        return
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        write_merged(Path(folder), model)
        yield replace(model, name=folder, revision=None)


def load_embedding(model: Pretrained) -> Tensor:
    """Return a model's embedding table [vocabulary, hidden], with any adapter merged in."""
    if model.base:
        return model.load().get_input_embeddings().weight.detach()
    return load_ends(model, torch.float32, torch.device("cpu"))[0].weight.detach()
