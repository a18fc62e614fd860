"""Gives prompts that share a prefix a trunk to copy it from, as the turns of a dialogue have."""

from collections.abc import Sequence

from distill import Prompt, shared_length
from distill.prefixes import longest_prefixes


def find_trunks(prompts: Sequence[Prompt], opening: int) -> dict[Prompt, Prompt]:
    """Return the trunk of each prompt that shares more than the `opening`, which all have and which is read anyway."""
    trunks = dict[Prompt, Prompt]()
    by_prefix = dict[Prompt, Prompt]()
    for prompt, length in zip(prompts, longest_prefixes(prompts), strict=True):
        if length > opening:
            trunks[prompt] = by_prefix.setdefault(prompt[:length], prompt[: length + 1])
    return trunks


def copied_length(prompt: Prompt, trunk: Prompt) -> int:
    """Return how many tokens a prompt takes from its trunk. A prompt's last token is left to its first step."""
    return shared_length(prompt[:-1], trunk[:-1])
