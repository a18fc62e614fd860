"""Holds a reply to its request's terms: llguidance masks the target's logits, and stop strings end the reply.

vLLM, SGLang and llama.cpp let a draft propose freely, and mask only the target's side. So does our loop. A draft gains
from a grammar only by what it has learnt from the masked distribution.
"""

import functools
import json
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from distill import Batch, Document, UserError, first_line
from distill.marks import Grammar, Terms

Mask = bytes | None  # A bit for each token, which is set if it may come next. None allows all.

_CACHED_GRAMMARS = 256
_MAX_CHARACTERS = 200_000  # llguidance limits the rest of the work by counting its steps.
_PENALTY = 1e4  # Unlike minus infinity, it leaves a distribution where a draft's vocabulary has no allowed token.
# By default llguidance also fixes how a forced text is split into tokens, which the engines' usual backends do not.
_OPTIONS = '%llguidance {"no_forcing": true}\n'


class BadGrammar(UserError):
    """A grammar cannot be compiled."""


class Grammars:
    """Compiles grammars for one tokenizer, and keeps those that were used last."""

    def __init__(self, tokenizer: Any, vocab_size: int, stop_tokens: frozenset[int]) -> None:
        self.tokenizer = tokenizer
        self.stop_tokens = stop_tokens
        self._vocab_size = vocab_size
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self._compile)

    def check(self, grammar: Grammar) -> None:
        """Raise `BadGrammar` with the reason if a grammar cannot be used."""
        if isinstance(fault := self._compiled(grammar), str):
            raise BadGrammar(fault)

    def matcher(self, grammar: Grammar) -> Any:
        """Return a new matcher, at the start of a reply."""
        self.check(grammar)
        return self._compiled(grammar).deep_copy()

    @cached_property
    def reads_tokenizer(self) -> bool:
        """Return whether llguidance can tell each token's bytes, without which no grammar applies."""
        try:
            return self._vocabulary is not None
        except ValueError:
            return False

    @cached_property
    def _vocabulary(self) -> Any:
        from llguidance.hf import from_tokenizer

        return from_tokenizer(self.tokenizer, max(self._vocab_size, len(self.tokenizer)), sorted(self.stop_tokens))

    def _compile(self, grammar: Grammar) -> Any:
        """Return a matcher, or the reason why there is none. Either is cached."""
        from llguidance import LLMatcher  # Most jobs have no grammar.

        if len(grammar.text) > _MAX_CHARACTERS:
            return f"it is longer than {_MAX_CHARACTERS:,} characters"
        try:
            matcher = LLMatcher(self._vocabulary, _OPTIONS + _as_lark(grammar), log_level=0)
        except Exception as error:  # The converter from GBNF raises no narrower kind.
            return first_line(error)
        matcher.compute_bitmask()  # A grammar that no text fits fails only here.
        return matcher.get_error().partition("\n")[0] if matcher.is_error() else matcher


def _as_lark(grammar: Grammar) -> str:
    from llguidance import gbnf_to_lark, regex_to_lark

    if grammar.kind == "json":
        return f"start: %json {json.dumps(json.loads(grammar.text))}"
    if grammar.kind == "regex":
        return f"start: /{regex_to_lark(grammar.text, '')}/"
    return gbnf_to_lark.any_to_lark(grammar.text)


class Guide:
    """Follows one reply, and says which tokens may come next and where it ends."""

    def __init__(self, grammars: Grammars, terms: Terms) -> None:
        self.has_ended = False
        self._grammars = grammars
        self._terms = terms
        self._matcher = grammars.matcher(terms.grammar) if terms.grammar else None
        self._reply = list[int]()
        # A token holds at least a byte. One more keeps the leading space that decoding may drop.
        self._window = max((len(text.encode()) + 1 for text in terms.stop), default=0)

    def mask(self) -> Mask:
        return self._matcher.compute_bitmask() if self._matcher else None

    def masks(self, tokens: Sequence[int], parents: Sequence[int]) -> list[Mask]:
        """Return the masks at the anchor and after each proposed token. `parents` are indices into that list.

        A token that is not allowed is never accepted, so nothing behind it needs a mask.
        """
        masks: list[Mask] = [None] * (len(tokens) + 1)

        def visit(row: int, matcher: Any) -> None:
            mask = masks[row] = matcher.compute_bitmask()
            for node, token in enumerate(tokens):
                if parents[node] == row and token not in self._grammars.stop_tokens and _allows(mask, token):
                    matcher.consume_token(token)
                    visit(node + 1, matcher)
                    matcher.rollback(1)

        if self._matcher:
            visit(0, self._matcher)
        return masks

    def accept(self, tokens: Iterable[int]) -> list[int]:
        """Add tokens to the reply, and return those up to its end."""
        before = len(self._reply)
        for token in tokens:
            self._reply.append(token)
            if self._matcher:
                self._matcher.consume_token(token)
            if len(self._reply) == self._terms.max_tokens or self._has_stop_string():
                self.has_ended = True
                break
        return self._reply[before:]

    def _has_stop_string(self) -> bool:
        if not self._window:
            return False
        text = self._grammars.tokenizer.decode(self._reply[-self._window :], clean_up_tokenization_spaces=False)
        return any(stop in text for stop in self._terms.stop)


def masks_along(grammars: Grammars, grammar: Grammar, reply: Sequence[int]) -> list[Mask]:
    """Return the mask for each token of a reply. A logged one may break the grammar, and has none from there on."""
    matcher = grammars.matcher(grammar)
    masks: list[Mask] = []
    for token in reply:
        mask = matcher.compute_bitmask()
        if not _allows(mask, token):
            break
        masks.append(mask)
        matcher.consume_token(token)
    return masks + [None] * (len(reply) - len(masks))


def _allows(mask: bytes, token: int) -> bool:
    return bool(mask[token >> 3] >> (token & 7) & 1)


class MaskTable(NamedTuple):
    """Holds many masks, with equal ones once."""

    bits: Tensor  # [distinct, bytes]
    rows: Tensor  # [masks]: indices into `bits`

    @staticmethod
    def of(masks: Sequence[Mask]) -> "MaskTable | None":
        """Return the table of these masks, or None if they all allow everything."""
        places = {mask: place for place, mask in enumerate(dict.fromkeys(masks))}
        size = max(map(len, filter(None, places)), default=0)
        if not size:
            return None
        joined = bytearray().join(mask or b"\xff" * size for mask in places)
        bits = torch.from_numpy(np.frombuffer(joined, np.uint8)).view(-1, size)
        return MaskTable(bits, torch.tensor([places[mask] for mask in masks]))


def forbid(logits: Tensor, bits: Tensor, vocabulary: Tensor | None = None) -> Tensor:
    """Rule out tokens in logits [rows, tokens] by masks [rows, bytes]. `vocabulary` names the tokens, if not all."""
    if vocabulary is None:
        weights = 1 << torch.arange(8, dtype=torch.uint8, device=bits.device)
        allowed = (bits[..., None] & weights).flatten(1)[:, : logits.shape[1]]
    else:
        allowed = bits.index_select(1, vocabulary >> 3) & (1 << (vocabulary & 7)).to(torch.uint8)
    return torch.add(logits, allowed.clamp(max=1) ^ 1, alpha=-_PENALTY)


def apply_masks(logits: Tensor, masks: Sequence[Mask]) -> Tensor:
    """Return logits [rows, vocabulary] without the tokens that each row's mask rules out."""
    table = MaskTable.of(masks)
    return logits if table is None else forbid(logits, table.bits[table.rows].to(logits.device))


def with_masks(batch: Batch, documents: Sequence[Document], grammars: Grammars) -> Batch:
    """Return the batch of these documents with the mask under which each of its labels was chosen."""
    masks = list[Mask]()
    for document in documents:
        own: list[Mask] = [None] * document.length
        tokens = document.tokens
        labels = document.labels
        for span, grammar in zip(document.spans, document.grammars, strict=True):
            if grammar and span:
                reply = [tokens[span.start], *labels[span.start : span.stop]]
                own[span.start : span.stop] = masks_along(grammars, grammar, reply)[1:]
        masks += own
    table = MaskTable.of(masks)
    if table is None:
        return batch
    device = batch.tokens.device
    return replace(batch, mask_bits=table.bits.to(device), mask_rows=table.rows.to(device))
