"""Finds the prefixes that requests share, such as system prompts, lists of tools and documents.

Prompts form a tree, as the turns of a dialogue do: a trunk, with branches that fork from it. A prefix ends at a fork
that follows a long stretch without one. So the few words with which two questions happen to begin are no part of it.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence

from distill.documents import shared_length
from distill.marks import Prompt, image_key

LEAST_STRETCH = 32  # Tokens. Engines cache in blocks of 16 or more, and a template's own opening is shorter.

Cuts = tuple[int, ...]  # The ascending lengths of a prompt's shared prefixes. Its last token is in none.


def find_prefixes(prompts: Sequence[Prompt], owners: Sequence[Hashable] | None = None) -> list[Cuts]:
    """Return the cuts of each prompt. A prefix needs two `owners`, such as conversations. By default all differ."""
    owners = range(len(prompts)) if owners is None else owners
    cuts: list[Cuts] = [()] * len(prompts)
    forks = [([index for index, prompt in enumerate(prompts) if image_key(prompt) is None], 0)]
    while forks:
        members, start = forks.pop()
        if len({owners[index] for index in members}) < 2:
            continue
        tails = [prompts[index][start:-1] for index in members]
        end = start + shared_length(min(tails), max(tails))
        branches = defaultdict[int, list[int]](list)
        for index in members:
            if end - start >= LEAST_STRETCH:
                cuts[index] += (end,)
            if end < len(prompts[index]) - 1:
                branches[prompts[index][end]].append(index)
        forks += [(branch, end) for branch in branches.values()]
    return cuts


def longest_prefixes(prompts: Sequence[Prompt], owners: Sequence[Hashable] | None = None) -> list[int]:
    """Return the length of each prompt's longest shared prefix, or 0."""
    return [max(cuts, default=0) for cuts in find_prefixes(prompts, owners)]
