"""Times replies of realistic lengths on random targets: an 8B with each layout of its cache, and a hybrid."""

import functools
from typing import Any

import torch

from bench.proof.base import Cells, Part, Row, Setup, draw_lengths
from bench.synthetic import random_document
from distill import Sampling
from distill.runtime.paged import PAGE
from distill.targets import ReplyWriter

_LAYOUTS: dict[str, dict[str, Any]] = {
    f"pages of {PAGE} tokens": {},
    f"pages of {PAGE // 2} tokens": {"page": PAGE // 2},
    "whole rows": {"page": 0},
}


def time_replies(setup: Setup, name: str, count: int, options: dict[str, Any]) -> Cells:
    """Time the writing of replies. A random model draws all tokens about equally, so its stop tokens set the length."""
    target = setup.target(name)
    mean, limit = setup.size((500, 2048), (4, 8))
    target.stop_tokens = frozenset(range(0, target.vocab_size, mean))
    torch.manual_seed(0)
    lengths = draw_lengths(setup.size(count, 4), setup.size(120, 6), limit)
    prompts = [random_document(target, length, 0).prompt for length in lengths]
    writer = ReplyWriter(target, Sampling(1.0), limit, **options)
    began = target.runtime.clock()
    tokens = sum(len(document.reply) for document, _ in writer.write(prompts))
    seconds = target.runtime.clock() - began
    hours = seconds / len(prompts) * 1e5 / 3600
    return [round(tokens / seconds), hours, round(tokens / len(prompts)), torch.cuda.max_memory_allocated() / 1e9]


def rows(setup: Setup) -> list[Row]:
    dense = [Row("8b", way, functools.partial(time_replies, setup, "8b", 768, own)) for way, own in _LAYOUTS.items()]
    return [*dense, Row("9b, a hybrid", "", functools.partial(time_replies, setup, "9b", 256, {}))]


_COLUMNS = ["Tokens/s", "Hours per 100k", "Mean reply", "Memory, GB"]
PART = Part("Replies. So few of them make the last, long ones weigh more than in a run", _COLUMNS, rows, compares=True)
