"""A clock that only the models' work moves, so that no job in a test decides by how busy the machine is."""

from functools import wraps

from distill.runtime.cache import KVCache
from distill.runtime.device import Runtime
from distill.targets import Target
from train.step import Trainer


def install(patch):
    """A pass costs its model's price, and a twentieth more for each token. Returns the prices, for a test to edit."""
    prices = {"Target": 1.0, "Eagle3": 0.1, "Lm": 0.3, "Trainer": 5.0}
    now = 0.0

    def spend(seconds):
        nonlocal now
        now += seconds * (1 + now / 1e5)  # It slows a little, so a test can tell a second timing from a stored one.
        return now

    def charge(owner, name, work):
        real = getattr(owner, name)

        @wraps(real)
        def priced(*given, **options):
            model, tokens = work(*given)
            spend(prices.get(type(model).__name__, 0.2) * (1 + tokens / 20) / 100)
            return real(*given, **options)

        patch(owner, name, priced)

    charge(KVCache, "run", lambda _, forward, first, *__: (forward.__self__, first.shape[:2].numel()))
    charge(Target, "append", lambda target, _, tokens, *__: (target, tokens.numel()))  # The general path's pass.
    charge(Trainer, "accumulate", lambda trainer, *_: (trainer, 0))
    patch(Runtime, "clock", lambda self: spend(1e-8))
    return prices
