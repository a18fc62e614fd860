"""Divides replies into slices: by source, category and adapter, and by the length of their context."""

from collections import defaultdict
from collections.abc import Callable, Sequence

from distill import terms_of
from eval.decode import Decoded

_SHORT = 128  # Tokens of context in the first bucket; each later one is twice as wide.


def slices_of(runs: Sequence[Decoded]) -> dict[tuple[str, str], list[int]]:
    """Return the indices of each slice's runs, by its kind and name. A kind that no run has is left out."""
    by_length = sorted(range(len(runs)), key=lambda index: len(runs[index].prompt_ids))
    kinds: dict[str, tuple[Sequence[int], Callable[[Decoded], str | None]]] = {
        "source": (range(len(runs)), lambda run: run.source),
        "category": (range(len(runs)), lambda run: run.category),
        "adapter": (range(len(runs)), lambda run: terms_of(run.prompt_ids).adapter),
        "context": (by_length, lambda run: context_bucket(len(run.prompt_ids))),
    }
    slices = defaultdict(list)
    for kind, (order, label) in kinds.items():
        if any(map(label, runs)):
            for index in order:
                slices[kind, label(runs[index]) or "(none)"].append(index)
    return dict(slices)


def context_bucket(length: int) -> str:
    low = 1 << (length.bit_length() - 1)
    return f"under {_SHORT} tokens" if length < _SHORT else f"{low} to {2 * low - 1} tokens"
