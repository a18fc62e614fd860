"""Resizes and unties a model's token tables, which are its embedding and its output head."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch


def resize_tables(model: Any, size: int) -> None:
    """Cut or pad the tables to `size` tokens. A new row is the mean of the others, so that no load is random."""
    old_size = model.config.get_text_config().vocab_size
    if size == old_size:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        table.weight.data[old_size:] = table.weight.data[:old_size].mean(0)


@contextmanager
def untied(model: Any, embedding: Any, head: Any) -> Iterator[None]:
    """Give a tied `head` its own weights for the block. Tie the model's tables again if they are still equal then."""
    if head.weight is not embedding.weight:
        yield
        return
    head.weight = torch.nn.Parameter(head.weight.detach().clone())
    yield
    embedding = model.get_input_embeddings()  # The block may have replaced either module.
    head = model.get_output_embeddings()
    is_tied = torch.equal(head.weight, embedding.weight)
    if is_tied:
        head.weight = embedding.weight
    for config in (model.config, model.config.get_text_config()):
        config.tie_word_embeddings = is_tied
