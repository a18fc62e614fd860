"""Makes as many different prompts as a wave needs from the few that the tuning has."""

import itertools
import random
from collections.abc import Iterator, Sequence

from distill import Prompt, shared_length, strip_marks, terms_of, with_terms

_TRIES = 100  # After so many splices that are not new, the prompts are too short to give more.
_DIGITS = 3  # Of a prompt's number.


def distinct_prompts(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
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


def number_prompts(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Yield prompts endlessly, each with a number written over its start, so that none can use another's prefill."""
    digits = sorted({token for prompt in prompts for token in strip_marks(prompt)})
    for number, prompt in enumerate(distinct_prompts(prompts)):
        mark = [digits[number // len(digits) ** place % len(digits)] for place in range(min(_DIGITS, len(prompt) - 1))]
        numbered = prompt[0], *mark, *prompt[1 + len(mark) :]  # Many models write nonsense without their first token.
        yield with_terms(numbered, terms_of(prompt).unconstrained)  # These time rounds, and must not end early.


def _splices(prompts: Sequence[Prompt]) -> Iterator[Prompt]:
    """Yield splices that keep what all prompts begin and end with, such as the template's tokens."""
    terms = {tuple(strip_marks(prompt)): terms_of(prompt) for prompt in prompts}
    prompts = list(terms)
    if len(prompts) > 1:
        head = shared_length(*prompts)
        tail = shared_length(*(prompt[head:][::-1] for prompt in prompts))
    else:
        head = tail = len(prompts[0]) // 4
    longest = max(map(len, prompts))
    rng = random.Random(0)
    while True:
        first, second = rng.choices(prompts, k=2)
        end = second[rng.randint(head, len(second) - tail) :]
        # It is no longer than the longest prompt, for which the servers are sized.
        start = first[: min(rng.randint(head, len(first) - tail), longest - len(end))]
        yield with_terms((*start, *end) or second, terms[second])
