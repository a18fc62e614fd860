"""Scores a reply's tokens by the target's own logits, to tell whether the target could have written them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from distill import Document, Sampling, terms_of
from distill.bundles import Bundle
from distill.samples import bundle_documents
from distill.targets import Ends, Features
from distill.targets.grammars import apply_masks, masks_along

Values = NDArray[np.float32]

OPENING = 4  # Tokens. A model soon expects a constant reply to go on, so only its opening shows it.
CONFIDENT = 3.0  # Nats per token. No other model's text, and no person's, is this much less likely than the target's.
BLIND = 0.5  # Of the way from the target's own tokens to blind ones.
_ROWS = 128  # Tokens whose logits exist at one time.
_LOWEST = -1e4  # Some heads mask tokens with minus infinity.


class Scores(NamedTuple):
    """Holds one value for each token. `Expected` is over the distribution that the target draws its own tokens from."""

    shortfall: Values  # The expected logit less the token's. When greedy, that is the gap to the best token.
    variance: Values  # Of the shortfall, for a token of the target's own.
    chance: Values  # The expected shortfall of a token drawn blindly from the vocabulary.
    rank: Values  # The probability of the likelier tokens, and half of its own: 1/2 on average.

    @classmethod
    def concatenate(cls, parts: Iterable["Scores"]) -> "Scores":
        return cls(*map(np.concatenate, zip(*parts, strict=True)))

    def first(self, count: int) -> "Scores":
        return Scores(*(values[:count] for values in self))

    def exceeds(self, nats: float) -> bool:
        """Return whether the mean shortfall is above `nats`, and too far above 0 to be bad luck."""
        return bool(self.shortfall.mean() > nats and self.shortfall.sum() > 4 * np.sqrt(self.variance.sum()))

    def is_near_chance(self, share: float) -> bool:
        """Return whether the tokens lie more than this share of the way from the target's own to blind ones."""
        return self.exceeds(share * float(self.chance.mean()))

    @property
    def is_blind(self) -> bool:
        """Return whether a reply, or its opening, is little better than random tokens."""
        return self.is_near_chance(BLIND) or self.first(OPENING).is_near_chance(BLIND)

    @property
    def is_nonsense(self) -> bool:
        """Return whether it is so by a margin that only a trained target can show."""
        return any(part.is_near_chance(BLIND) and part.exceeds(CONFIDENT) for part in (self, self.first(OPENING)))


class Scorer(NamedTuple):
    """Gives the target's logits along a reply, whether its layers are here or in a server."""

    ends: Ends
    features: Callable[[Sequence[Document]], Features]

    @torch.no_grad()
    def reply_states(self, documents: Iterable[Document]) -> Iterator[tuple[Document, Tensor]]:
        """Yield each document, in any order, with the final states [reply tokens, hidden] that predict its reply."""
        for joined in bundle_documents(documents):
            final = self.features([joined]).final
            bundle = joined if isinstance(joined, Bundle) else Bundle.join([joined])
            for number, member in enumerate(bundle.members):
                first = bundle.place(number, len(member.prompt) - 1)
                yield member, final[first : first + member.length - len(member.prompt) + 1]


@torch.no_grad()
def score(target: Ends, states: Tensor, document: Document, sampling: Sampling) -> Scores:
    """Score a reply, given its `reply_states`. Where the target's logits are not numbers, neither are the scores."""
    reply = document.reply[: len(states)]
    tokens = torch.tensor(reply, device=states.device)[:, None]
    grammar = terms_of(document.prompt).grammar
    masks = masks_along(target.pretrained.grammars, grammar, reply) if grammar else []
    parts = []
    for number, (rows, chosen) in enumerate(zip(states.split(_ROWS), tokens.split(_ROWS), strict=True)):
        free = target.logits(rows).clamp(min=_LOWEST)
        logits = apply_masks(free, masks[number * _ROWS :][:_ROWS])
        best = logits.amax(-1, keepdim=True)
        typical = free.median(-1).values - best[:, 0]
        logits = logits - best
        own = logits.gather(1, chosen)
        if sampling.greedy:
            expected = variance = torch.zeros_like(own[:, 0])
            rank = torch.where(own[:, 0] < 0, 1.0, 0.5)
        else:
            chances = sampling.probabilities(logits)
            expected = (chances * logits).sum(-1)
            variance = (chances * (logits - expected[:, None]).square()).sum(-1)
            rank = (chances * (1 + (logits - own).sign()) / 2).sum(-1)
        columns = expected - own[:, 0], variance, expected - typical, rank
        parts.append(Scores(*(column.cpu().numpy() for column in columns)))
    return Scores.concatenate(parts)
