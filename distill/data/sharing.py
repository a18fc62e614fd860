"""Estimates from a sample of training prompts, whose conversations are not numbered, how much of them is shared."""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from statistics import fmean

from distill.data.conversation import Chat, Conversation
from distill.prefixes import longest_prefixes


def with_prefixes(sample: Sequence[Conversation]) -> list[Conversation]:
    """Return the prompts, each with the `prefix` that it shares with those of other conversations."""
    lengths = longest_prefixes([each.prompt for each in sample], list(map(_owner, sample)))
    return [replace(each, prefix=length) for each, length in zip(sample, lengths, strict=True)]


def mean_prefix(sample: Sequence[Conversation]) -> int:
    """Return the tokens that a typical prompt shares. A sample misses rare prefixes, so this errs low."""
    return int(fmean([each.prefix for each in with_prefixes(sample)] or [0]))


def _owner(conversation: Conversation) -> Hashable:
    """Tell conversations apart by the user's first words."""
    messages = conversation.content.messages if isinstance(conversation.content, Chat) else []
    return next((each["content"] for each in messages if each["role"] == "user"), conversation.prompt)
