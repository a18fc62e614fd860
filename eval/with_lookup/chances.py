"""Estimates which of a few tokens comes next, from a draft's probabilities and from prompt lookup's matches.

The model is a softmax over the tokens and "none of them". A token's score is a weighted sum of its features.
"""

from collections.abc import Mapping, Sequence
from math import log
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from eval.with_lookup.matches import Match

Array = NDArray[np.float64]

# The weights of an uncalibrated draft. The second group applies where the draft has not been run.
PRIOR = {
    "bias": -0.3,
    "odds": 0.7,
    "favourite": 0.0,
    "unknown": -2.0,
    "deep": 0.0,
    "deep_odds": 0.0,
    "match": 0.3,
    "length": 1.0,
    "count": 0.4,
    "share": 0.5,
    "distance": 0.0,
    "alone": -1.2,
    "alone_length": 1.3,
    "alone_count": 0.5,
    "alone_share": 1.0,
    "alone_distance": 0.0,
}
_MOST_ODDS = 6.0  # Log-odds are clipped here: a draft that is off its domain is wrong by any margin.
_TINY = 1e-9
_PRIOR_STRENGTH = 3.0
_LEARNING_RATE = 0.06
_CALIBRATED_SHARE = 0.9  # At the start of a reply.
_LEAST_SHARE = 0.0005  # So that a model can return when the reply changes its subject.


class Options(NamedTuple):
    """Holds the tokens that may come next at one position."""

    tokens: list[int]  # As target ids.
    features: Array  # [tokens, features], in the order of PRIOR


def lookup_options(matches: Mapping[int, Match]) -> Options:
    """Describe prompt lookup's candidates, where the draft has not been run."""
    rows = [[0.0] * (len(PRIOR) - 5) + _match_features(match) for match in matches.values()]
    return Options(list(matches), np.array(rows).reshape(-1, len(PRIOR)))


def joint_options(matches: Mapping[int, Match], q: Mapping[int, float | None], depth: int) -> Options:
    """Describe the tokens in `q`, which holds the draft's probability of each, or None outside its vocabulary.

    The first is the draft's favourite, and the others are lookup's candidates.
    """
    rest = max(_TINY, 1 - sum(filter(None, q.values())))
    rows = list[list[float]]()
    for token, probability in q.items():
        odds = 0.0 if probability is None else min(_MOST_ODDS, max(-_MOST_ODDS, log(probability / rest + _TINY)))
        is_favourite = not rows
        is_deep = depth > 0
        drafted = [1, odds, is_favourite, probability is None, is_deep, odds if is_deep else 0]
        rows.append(drafted + _match_features(matches.get(token)) + [0] * 5)
    return Options(list(q), np.array(rows))


def _match_features(match: Match | None) -> list[float]:
    if match is None:
        return [0.0] * 5
    return [1, log(match.length), log(match.repeats), log(match.share) / 2, log(match.distance / 50)]


class Chances:
    """Mixes the calibrated model with the uncalibrated one for one reply, and adapts both as its tokens are verified.

    A calibration holds on the draft's own domain, and is far too sure off it. So each model counts by how well it has
    predicted this reply.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        self.weights = np.array([[given.get(name, PRIOR[name]) for name in PRIOR] for given in (weights, PRIOR)])
        self.shares = np.array([_CALIBRATED_SHARE, 1 - _CALIBRATED_SHARE])

    def estimate(self, options: Options) -> Array:
        """Return each token's chance of coming next. They sum to less than 1."""
        return self.shares @ self._estimate_each(options)[:, :-1] if options.tokens else np.zeros(0)

    def learn(self, options: Options, token: int) -> None:
        """Update the shares by Bayes' rule, and the weights by a gradient step, on the token that really came."""
        if not options.tokens:
            return
        chances = self._estimate_each(options)
        came = np.equal(options.tokens, token)
        shares = self.shares * chances[:, came.argmax() if came.any() else -1]
        self.shares = _LEAST_SHARE + (1 - 2 * _LEAST_SHARE) * shares / shares.sum()
        self.weights += _LEARNING_RATE * (came - chances[:, :-1]) @ options.features

    def _estimate_each(self, options: Options) -> Array:
        """Return each model's chances [2, tokens + 1], with that of "none of them" last."""
        odds = np.ones((2, len(options.tokens) + 1))
        odds[:, :-1] = np.exp(self.weights @ options.features.T)
        return odds / odds.sum(1, keepdims=True)


def fit(examples: Sequence[tuple[Options, int]]) -> dict[str, float]:
    """Return the weights that best predict the token of each example. With few examples they stay near PRIOR."""
    from scipy.optimize import minimize  # Slow to import.

    prior = np.array(list(PRIOR.values()))
    features = np.concatenate([np.zeros((0, len(PRIOR))), *(options.features for options, _ in examples)])
    owners = np.array([index for index, (options, _) in enumerate(examples) for _ in options.tokens], dtype=int)
    came = np.array([each == token for options, token in examples for each in options.tokens], dtype=float)

    def loss_and_gradient(weights: Array) -> tuple[float, Array]:
        scores = features @ weights
        change = weights - prior
        totals = 1 + np.bincount(owners, np.exp(scores))
        loss = np.log(totals).sum() - came @ scores + _PRIOR_STRENGTH * change @ change / 2
        return loss, (np.exp(scores) / totals[owners] - came) @ features + _PRIOR_STRENGTH * change

    weights = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=[(-4, 4)] * len(prior)).x
    return dict(zip(PRIOR, weights.round(3).tolist(), strict=True))
