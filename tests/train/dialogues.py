"""Turns that share a history, and a comparison of two steps."""

import random

from torch.testing import assert_close

from distill import Document


def turns_of(seed, count=5):
    """Some replies stay in the history, some are rewritten there, and one turn has another opening."""
    rng = random.Random(seed)
    history = [1]
    turns = []
    for number in range(count):
        history += rng.choices(range(3, 64), k=rng.randint(1, 6))
        turns.append(Document(tuple(history), tuple(rng.choices(range(3, 64), k=rng.randint(2, 9)))))
        history += turns[-1].reply if number % 2 else turns[-1].reply[1:]
    return [Document((9, 8), (7, 6, 5)), *turns]


def assert_same(ours, theirs):
    scale = max(float(gradient.abs().max()) for gradient in theirs[2])
    assert_close(ours[0], theirs[0], rtol=2e-4, atol=0)
    assert_close(ours[1][0], theirs[1][0])
    assert_close(ours[2], theirs[2], rtol=0, atol=3e-3 * scale)
