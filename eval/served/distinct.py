"""Makes as many different prompts as a wave needs from the few that the tuning has."""

import itertools
import random
from collections.abc import Iterator, Sequence

from distill import Prompt

_TRIES = 100  # After so many splices that are not new, the prompts are too short to give more.


def distinct(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Yield the prompts, and then endlessly the start of one joined to the end of another.

    Equal requests flatter an engine: they share their experts, and a lookup can copy one reply from another.
    """
    originals = list(dict.fromkeys(prompts))
    yield from originals
    seen = set(originals)
    splices = _splices(originals)
    while True:
        new = (prompt for prompt in itertools.islice(splices, _TRIES) if prompt not in seen)
        prompt = next(new, None) or next(splices)
        seen.add(prompt)
        yield prompt


def _splices(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Yield splices that keep what all prompts begin and end with, such as the template's tokens."""
    if len(prompts) > 1:
        head = _shared_start(prompts)
        tail = _shared_start([prompt[head:][::-1] for prompt in prompts])
    else:
        head = tail = len(prompts[0]) // 4
    longest = max(map(len, prompts))
    rng = random.Random(0)
    while True:
        first, second = rng.choices(prompts, k=2)
        end = second[rng.randint(head, len(second) - tail) :]
        # It is no longer than the longest prompt, for which the servers are sized.
        start = first[: min(rng.randint(head, len(first) - tail), longest - len(end))]
        yield (*start, *end) or second


def _shared_start(prompts: Sequence[Prompt]) -> int:
    columns = zip(*prompts, strict=False)
    return len(list(itertools.takewhile(lambda tokens: len(set(tokens)) == 1, columns)))
