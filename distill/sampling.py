"""Samples tokens in the same way for reply generation, the loss and evaluation."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from distill.errors import require

NO_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_TIES = 32  # Top-k also keeps the tokens that tie with its last one, as a few do in bf16.
_GROUP = 16  # Tokens that `best_tokens` judges by their maximum.


@dataclass
class Sampling:
    """Holds the settings that turn logits into a distribution. A temperature of 0 means greedy decoding."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0

    def __post_init__(self) -> None:
        require(0 <= self.temperature < math.inf, f"sampling.temperature is {self.temperature}; use 0 or more.")
        require(0 < self.top_p <= 1, f"sampling.top_p is {self.top_p}; use a value above 0 and at most 1.")
        require(self.top_k >= 0, f"sampling.top_k is {self.top_k}; use 0 (off) or more.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def candidates(self, logits: Tensor) -> Tensor | None:
        """Return the ascending tokens [rows, few] that top-k may keep, or None if that would be most of them.

        On their logits alone, `probabilities` gives what it gives those tokens among all.
        """
        count = 2 * self.top_k + _TIES
        if not self.top_k or 2 * count > logits.shape[-1]:
            return None
        return best_tokens(logits, count)

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return probabilities [rows, vocabulary], warped in the order of transformers' `generate`. Not if greedy."""
        scores = logits.float() / self.temperature
        if self.top_k:
            best = scores.topk(min(self.top_k, scores.shape[-1])).values
            scores = scores.masked_fill(scores < best[:, -1:], -math.inf)
            scores = scores if self.top_p == 1 else _nucleus(scores, best, self.top_p)
        elif self.top_p < 1:
            scores = _top_p(scores, self.top_p)
        return scores.softmax(-1)


def best_tokens(logits: Tensor, count: int) -> Tensor:
    """Return the ascending tokens [rows, count] with the highest logits [rows, vocabulary]."""
    vocabulary = logits.shape[-1]
    members = math.gcd(vocabulary, _GROUP)
    groups = vocabulary // members
    if not logits.is_cpu or members < _GROUP or groups < 4 * count:
        return logits.topk(count, sorted=False).indices.sort().values
    # A CPU finds maxima far faster than a top-k, and the best tokens lie in the groups with the best maxima.
    firsts = logits.unflatten(-1, (members, groups)).amax(-2).topk(count, sorted=False).indices
    ids = (firsts[..., None, :] + torch.arange(0, vocabulary, groups)[:, None]).flatten(-2)
    return ids.gather(-1, logits.gather(-1, ids).topk(count, sorted=False).indices).sort().values


def _top_p(scores: Tensor, top_p: float) -> Tensor:
    """Apply top-p as transformers does, but sort only the values, which NumPy does many times faster on a CPU."""
    values = scores.detach()
    ascending = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values
    dropped = (ascending.softmax(-1).cumsum(-1)[:, :-1] <= 1 - top_p).sum(-1, keepdim=True)
    cut = ascending.gather(-1, dropped)
    below = scores < cut
    ties = scores == cut
    is_surplus = ties & (ties.cumsum(-1) <= dropped - below.sum(-1, keepdim=True))  # Of ties at the cut, the last stay.
    return scores.masked_fill(below | is_surplus, -math.inf)


def _nucleus(scores: Tensor, best: Tensor, top_p: float) -> Tensor:
    """Apply top-p without sorting the vocabulary, given each row's `best` scores in descending order."""
    total = scores.logsumexp(-1, keepdim=True)
    chances = (best - total).exp()
    cut = best.gather(-1, (chances.cumsum(-1) - chances < top_p).sum(-1, keepdim=True) - 1)
    above = (chances * (best > cut)).sum(-1, keepdim=True)
    ties = scores == cut
    later = ties.sum(-1, keepdim=True) - ties.cumsum(-1)  # Of tokens that tie at the cut, the last stay.
    is_surplus = ties & (later > 0) & (above + later * (cut - total).exp() >= top_p)
    return scores.masked_fill((scores < cut) | is_surplus, -math.inf)


def argmax(logits: Tensor) -> Tensor:
    """Return the argmax over the last dimension. On a CPU it uses NumPy's, which unlike torch's is vectorised."""
    if logits.is_cpu and logits.dtype == torch.float32:
        return torch.as_tensor(logits.detach().numpy().argmax(-1))
    if logits.is_cpu and logits.dtype == torch.bfloat16:
        # As integers, the bits are in the numbers' order, except that negative ones are reversed.
        bits = logits.detach().view(torch.int16).numpy()
        return torch.as_tensor(np.where(bits.max(-1) < 0, bits.argmin(-1), bits.argmax(-1)))
    return logits.argmax(-1)


def draw(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Draw a token per row of weights [rows, vocabulary], which need not sum to 1, using uniforms [rows] in [0, 1)."""
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)[:, 0]


class Sampler:
    """Draws tokens from a random stream of its own, so that decoding never disturbs training's stream."""

    def __init__(self, sampling: Sampling, seed: int = 0, device: torch.device | str = "cpu") -> None:
        self.sampling = sampling
        self._generator = torch.Generator(device).manual_seed(seed)

    def uniforms(self, count: int) -> Tensor:
        return torch.rand(count, generator=self._generator, device=self._generator.device, dtype=torch.float64)

    def pick(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Pick a token per row, and return it with the probabilities that it was drawn from (None when greedy)."""
        if self.sampling.greedy:
            return argmax(logits), None
        probabilities = self.sampling.probabilities(logits)
        return draw(probabilities, self.uniforms(len(logits))), probabilities

    def coins(self, chances: Tensor) -> list[bool]:
        """Flip a coin for each of the chances [count]. A chance of 1 or more always gives True."""
        return (self.uniforms(len(chances)) < chances).tolist()

    def choice(self, weights: Tensor) -> int:
        """Draw one index, in proportion to weights [vocabulary]."""
        index = int(draw(weights[None], self.uniforms(1)))
        require(index < len(weights), "The target's logits are not numbers. Check its weights and runtime.precision.")
        return index

    def distinct(self, probabilities: Tensor, count: int) -> Tensor:
        """Draw tokens [rows, count] in turn, without replacement. Tokens of probability 0 come last."""
        waits = torch.empty_like(probabilities, dtype=torch.float64).exponential_(generator=self._generator)
        return (probabilities / waits.clamp(min=1e-300)).topk(count).indices
