"""Marks a prompt's ids with whatever else its reply depends on: its images, and the terms of its request.

A mark is a negative number in the place of a token. It holds that token's id and a key, so every cache and comparison
that goes by ids tells such prompts apart. The first image token is marked for the images. The first token is marked for
an adapter, which changes all that follows. The last is marked for constraints, which leave every prefix as it is.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from distill.files import digest

Prompt = tuple[int, ...]  # Token ids, of which some may be marks.
_ID_BITS = 32
_IMAGE_BITS = 128
_TERMS_UNIT = 1 << (_ID_BITS + _IMAGE_BITS)


class Grammar(NamedTuple):
    """Says which texts a reply may be."""

    kind: Literal["json", "regex", "gbnf"]
    text: str


@dataclass(frozen=True)
class Terms:
    """Holds what a request asks for besides its prompt and its sampling."""

    adapter: str | None = None
    adapter_weights: str | None = None  # Their fingerprint, so that no cache outlives them.
    grammar: Grammar | None = None
    stop: tuple[str, ...] = ()
    max_tokens: int | None = None

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Self:
        grammar = record.get("grammar")
        return cls(**{**record, "grammar": grammar and Grammar(*grammar), "stop": tuple(record.get("stop", ()))})

    def record(self) -> dict[str, Any]:
        """Return the terms that are set, for JSON."""
        return {name: value for name, value in vars(self).items() if value}

    @property
    def unconstrained(self) -> "Terms":
        return Terms(self.adapter, self.adapter_weights)

    def limit(self, max_new_tokens: int) -> int:
        """Return the most tokens that a reply may have, given the job's own limit."""
        return min(max_new_tokens, self.max_tokens or max_new_tokens)


NO_TERMS = Terms()


class _TermsMark(int):
    """A mark that carries the terms for which it stands."""

    terms: Terms


def mark_image(token: int, key: int) -> int:
    """Return the mark that stands for an image token and the key to a prompt's images."""
    return ~(key << _ID_BITS | token)


def image_key(ids: Sequence[int]) -> int | None:
    """Return the key to the images of a prompt, or None if it has none."""
    mark = min(without_terms(ids), default=0)
    return ~mark >> _ID_BITS if mark < 0 else None


def strip_marks(ids: Sequence[int]) -> list[int]:
    """Return the ids that a model or a tokenizer reads."""
    if min(ids, default=0) >= 0:
        return list(ids)
    return [token if token >= 0 else ~token % (1 << _ID_BITS) for token in ids]


def terms_of(ids: Sequence[int]) -> Terms:
    """Return a prompt's terms. Of a part of a prompt, or one with its reply, only the adapter is known."""
    for token in (*ids[-1:], *ids[:1]):
        if isinstance(token, _TermsMark):
            return token.terms
    return NO_TERMS


def with_terms(ids: Sequence[int], terms: Terms) -> Prompt:
    """Return a prompt that is marked with these terms, and no others."""
    prompt = without_terms(ids)
    if terms.adapter:
        prompt = (_mark(prompt[0], terms.unconstrained), *prompt[1:])
    if terms != terms.unconstrained:
        prompt = (*prompt[:-1], _mark(_unmark(prompt[-1]), terms))
    return prompt


def without_terms(ids: Sequence[int]) -> Prompt:
    """Return the ids with only the mark of their images."""
    return tuple(ids) if min(ids, default=0) >= -_TERMS_UNIT else tuple(map(_unmark, ids))


def unconstrained(ids: Sequence[int]) -> Prompt:
    """Return a prompt that keeps only its adapter."""
    return with_terms(ids, terms_of(ids).unconstrained)


def prompt_record(prompt: Sequence[int], name: str) -> dict[str, Any]:
    """Return the fields that store a prompt as JSON: its ids under this name, and any `terms`."""
    terms = terms_of(prompt).record()
    return {name: list(without_terms(prompt))} | ({"terms": terms} if terms else {})


def read_prompt(record: Mapping[str, Any], name: str) -> Prompt:
    """Undo `prompt_record`."""
    return with_terms(record[name], Terms.from_record(record.get("terms", {})))


@functools.lru_cache(maxsize=1024)
def _mark(token: int, terms: Terms) -> int:
    key = int(digest(terms.record()), 16)
    mark = _TermsMark(~(key * _TERMS_UNIT + (token if token >= 0 else ~token)))
    mark.terms = terms
    return mark


def _unmark(token: int) -> int:
    if token >= -_TERMS_UNIT:
        return token
    inner = ~token % _TERMS_UNIT
    return ~inner if inner >> _ID_BITS else inner
