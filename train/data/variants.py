"""Makes more training prompts from few, by replacing their rare words and their numbers with similar ones.

A draft memorises the replies to a few hundred prompts. The target's replies to their variants are of the same kind, but
about other things, so the draft has to learn to copy from its context. docs/results.md compares other ways.
"""

import random
import re
from collections import Counter, defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from distill import Prompt, digest, image_key, shared_length, terms_of, with_terms, without_terms
from distill.data import Conversation, Lazy, Turn
from distill.run import ranks
from eval.inputs import Inputs

_COMMON = 0.1  # A word in this share of the prompts belongs to the task or the template, and stays.
_REPLACED = 0.6  # The share of the other words and numbers that a variant replaces.
_NEIGHBOURS = 48
_ROWS = 256  # Tokens whose similarities are in memory at once.
_TOKEN = re.compile(r"(\s?)(?:([0-9]+)|([^\W\d_]+))")


class Variants(Lazy[Conversation]):
    """Lists the prompts, then a variant of each, then another, up to `replies.per_prompt` forms of each.

    A variant depends only on the training prompts, the target and the seed, so its reply is cached like any other.
    Every rank must make this list.
    """

    def __init__(self, prompts: Sequence[Conversation], inputs: Inputs) -> None:
        self._prompts = prompts
        self._per_prompt = inputs.config.replies_per_prompt
        self._seed = inputs.config.reply_seed
        if self._per_prompt > 1:
            head = inputs.ends.head_weight
            # Once, since all ranks need the same prompts, and on the host, since an engine may need the whole GPU.
            self._words = ranks.on_main(lambda: _Words.find(prompts, inputs.pretrained.tokenizer, head.cpu()))

    def __len__(self) -> int:
        return len(self._prompts) * self._per_prompt

    def read(self, index: int) -> Conversation:
        number, place = divmod(index, len(self._prompts))
        original = self._prompts[place]
        if not number:
            return original
        rng = random.Random(digest([self._seed, original.prompt, place, number]))
        is_text = image_key(original.prompt) is None  # An image's record holds the text that it came with.
        prompt = original.prompt
        if is_text:
            prompt = with_terms(self._words.vary(without_terms(prompt), rng), terms_of(prompt))
        # Equal rows would count as repeated on purpose. These differ by their source, so equal prompts count once.
        return Conversation(prompt, (Turn(prompt),), source=f"variant {index}")


@dataclass(frozen=True)
class _Words:
    """Knows which tokens of the training prompts may be replaced, and by which."""

    openings: dict[int, int]  # By a prompt's hash: how many of its first tokens another prompt has too.
    similar: dict[int, list[int]]
    numbers: set[int]

    @classmethod
    def find(cls, conversations: Sequence[Conversation], tokenizer: Any, head: Tensor) -> Self:
        prompts = sorted({without_terms(each.prompt) for each in conversations})
        counts = Counter(token for prompt in prompts for token in set(prompt))
        least = min(len(prompts), max(2, _COMMON * len(prompts)))
        forms = _token_forms(tokenizer, len(head), common={token for token in counts if counts[token] >= least})
        similar = dict[int, list[int]]()
        for tokens in forms.values():
            similar |= _neighbours([token for token in tokens if token in counts], tokens, head)
        shared = [0, *map(shared_length, prompts, prompts[1:]), 0]
        openings = dict(zip(map(hash, prompts), map(max, shared, shared[1:]), strict=True))
        return cls(openings, similar, numbers={token for form in forms if "0" in form for token in forms[form]})

    def vary(self, prompt: Prompt, rng: random.Random) -> Prompt:
        """Replace a token in the same way wherever it stands. A shared opening stays as it is, and so do its words."""
        opening = prompt[: self.openings[hash(prompt)]]
        own = prompt[len(opening) :]
        fixed = set(opening) - self.numbers
        free = (token for token in dict.fromkeys(own) if token in self.similar and token not in fixed)
        replaced = {token: rng.choice(self.similar[token]) for token in free if rng.random() < _REPLACED}
        return (*opening, *(replaced.get(token, token) for token in own))


def _token_forms(tokenizer: Any, size: int, common: Container[int]) -> dict[str, list[int]]:
    """Group the numbers and the rare words of the vocabulary by their form, such as " A" for " Anna", or "00"."""
    ids = sorted(set(tokenizer.get_vocab().values()).intersection(range(size)) - set(tokenizer.added_tokens_decoder))
    # Alone, a token may be decoded without its leading space.
    first = tokenizer.encode("a", add_special_tokens=False)[:1]
    skipped = len(tokenizer.decode(first))
    forms = defaultdict(list)
    for token, text in zip(ids, tokenizer.batch_decode([[*first, token] for token in ids]), strict=True):
        if match := _TOKEN.fullmatch(text[skipped:]):
            space, digits, word = match.groups()
            if digits:
                forms[space + "0" * len(digits)].append(token)
            elif token not in common:
                forms[space + ("A" if word[0].isupper() else "a" if word[0].islower() else "x")].append(token)
    return forms


def _neighbours(tokens: list[int], candidates: list[int], head: Tensor) -> dict[int, list[int]]:
    """Return for each token the other candidates whose rows of the target's head are most like its own."""
    if not tokens or len(candidates) < 2:
        return {}
    rows = head[candidates].float()
    mean = rows.mean(0)
    rows = F.normalize(rows - mean, dim=1)
    found = {}
    for part in torch.tensor(tokens).split(_ROWS):
        places = ((head[part.tolist()].float() - mean) @ rows.T).topk(min(_NEIGHBOURS + 1, len(rows))).indices
        for token, nearest in zip(part.tolist(), places.tolist(), strict=True):
            found[token] = sorted({candidates[place] for place in nearest} - {token})
    return found
