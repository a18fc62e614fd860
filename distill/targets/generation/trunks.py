"""Gives prompts that share a prefix a trunk to copy it from, as the turns of a dialogue have."""

import itertools
from collections import Counter
from collections.abc import Sequence

from distill import Prompt, shared_length
from distill.prefixes import find_prefixes


def find_trunks(prompts: Sequence[Prompt], opening: int, least: int) -> dict[Prompt, Prompt]:
    """Return a trunk for each prompt: its longest shared prefix that saves `least` tokens in all, and one token more.

    All prompts have their first `opening` tokens in common, and those are read once anyway.
    """
    prefixes = [
        [prompt[:cut] for cut in cuts if cut > opening]
        for prompt, cuts in zip(prompts, find_prefixes(prompts), strict=True)
    ]
    counts = Counter(itertools.chain(*prefixes))
    trunks = dict[Prompt, Prompt]()
    by_prefix = dict[Prompt, Prompt]()
    for prompt, own in zip(prompts, prefixes, strict=True):
        for prefix in own:
            if (counts[prefix] - 1) * (len(prefix) - opening) >= least:
                trunks[prompt] = by_prefix.setdefault(prefix, prompt[: len(prefix) + 1])
    return trunks


def copied_length(prompt: Prompt, trunk: Prompt) -> int:
    """Return how many tokens a prompt takes from its trunk. A prompt's last token is left to its first step."""
    return shared_length(prompt[:-1], trunk[:-1])
