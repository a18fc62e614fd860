"""Finds the prompts that are mostly the same, such as repeats and branches of a reply, so that one is read for all."""

from collections.abc import Iterable, Iterator

from distill import Prompt, shared_length


def find_trunks(prompts: Iterable[Prompt], opening: int, least: int) -> dict[Prompt, Prompt]:
    """Return the longest of each group of like prompts, by its members, where copying from it saves `least` tokens.

    All prompts have their first `opening` tokens in common, and those are read once anyway.
    """
    trunks = dict[Prompt, Prompt]()
    for group in _like_prompts(prompts, opening):
        trunk = max(group, key=len)
        saved = sum(copied_length(prompt, trunk) - opening for prompt in group) - (len(trunk) - 1 - opening)
        if saved >= least:
            trunks |= dict.fromkeys(group, trunk)
    return trunks


def copied_length(prompt: Prompt, trunk: Prompt) -> int:
    """Return how many tokens a prompt takes from its trunk. A prompt's last token is left to its first step."""
    return shared_length(prompt[:-1], trunk[:-1])


def _like_prompts(prompts: Iterable[Prompt], opening: int) -> Iterator[list[Prompt]]:
    """Yield runs of the sorted prompts. Past the opening, neighbours in a run share over half of the shorter one."""
    group = list[Prompt]()
    for prompt in sorted(prompts):
        if group:
            needed = (opening + min(len(prompt), len(group[-1]))) // 2 + 1
            if prompt[:needed] != group[-1][:needed]:
                yield group
                group = []
        group.append(prompt)
    if group:
        yield group
