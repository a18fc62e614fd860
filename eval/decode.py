"""Implements the one decode loop. It treats a chain as a tree of one branch, and plain decoding as having no draft."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import torch
from torch import Tensor

from distill import Sampler, strip_marks, terms_of
from distill.drafters import DEFAULT_DEPTH, Proposal, Proposer, Shape, ancestry
from distill.drafters.base import CatchesUp, Drafting
from distill.targets import Target
from distill.targets.grammars import apply_masks
from distill.targets.warm import WarmPrefixes
from eval.verify import Verified, verify

PLAIN = Shape(0)

Verifier = Callable[[Tensor, Proposal, Sampler], Verified]


@dataclass
class Decoded:
    """Records one decoded reply: its tokens, the counts of each round, and where the time went."""

    prompt_ids: list[int]
    output_ids: list[int] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)  # Tokens emitted in each round. The prefill's token is in none.
    proposed: list[int] = field(default_factory=list)  # Tokens drafted in each round.
    accepted: list[int] = field(default_factory=list)  # Emitted tokens that the draft had proposed.
    corrected: list[bool] = field(default_factory=list)  # Whether the round ended by replacing a proposed token.
    seconds: float = 0.0
    prefill_seconds: float = 0.0  # The target's and the draft's.
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0  # The target's passes.
    conversation: int | None = None  # The number that all turns and rows of one conversation share.
    turn: int = 0
    category: str | None = None
    source: str | None = None
    weight: float = 1.0  # The traffic that its prompt stands for.
    prefix_tokens: int = 0  # The start of the prompt that other conversations share.
    prefix_seconds: float = 0.0  # What reading that would add to `seconds`, if it was warm; otherwise 0.


class WarmStart(NamedTuple):
    """Says how many of a prompt's first tokens are read before the clock starts, and holds them."""

    prefixes: WarmPrefixes
    length: int


class Decoding:
    """Decodes one reply, round by round. Creating it runs the prefill."""

    @torch.no_grad()
    def __init__(
        self,
        target: Target,
        prompt: Sequence[int],
        sampler: Sampler,
        draft: Proposer | None = None,
        verifier: Verifier = verify,
        warm: WarmStart | None = None,
    ) -> None:
        self.target = target
        self.sampler = sampler
        self.verifier = verifier
        self.result = Decoded(list(prompt))
        self.taps = draft.feature_layers if draft else ()
        self.cache = target.caches.lend(self)
        self.nothing = Proposal(torch.zeros(0, dtype=torch.long, device=target.runtime.device))
        self.drafting: Drafting | None = None
        self.guide = target.guide(prompt)  # Engines cache a compiled grammar, so that is not timed.
        target.adapt(prompt)
        unread = self._warm_up(warm, draft) if warm else None
        self.began = target.runtime.clock()
        start = warm.length if warm else 0
        features = target.prefill(self.cache, prompt, self.taps, start=start)
        first = verify(self._constrain(target.logits(features.final[0, -1:]), self.nothing), self.nothing, sampler)
        self.result.output_ids += self._cut_at_end([first.token])
        text = [*strip_marks(prompt), *self.result.output_ids]
        if self.drafting and unread is not None:
            self.drafting.commit(text[start:], torch.cat([unread, features.taps[0]]))
            if isinstance(self.drafting, CatchesUp):
                self.drafting.catch_up()
        elif draft:
            self.drafting = draft.start(text, features.taps[0])
        self.result.seconds = self.result.prefill_seconds = target.runtime.clock() - self.began

    def _warm_up(self, warm: WarmStart, draft: Proposer | None) -> Tensor:
        """Have the target and the draft read the prefix, and return its last taps, which go with the next token."""
        tokens = tuple(self.result.prompt_ids[: warm.length])
        prefix = warm.prefixes.start(self.cache, tokens, self.taps)
        clock = self.target.runtime.clock
        began = clock()
        if draft:
            self.drafting = draft.start(strip_marks(tokens), prefix.features.taps[:-1])
        self.result.prefix_seconds = prefix.seconds + clock() - began
        return prefix.features.taps[-1:]

    @property
    def has_ended(self) -> bool:
        is_stopped = self.guide is not None and self.guide.has_ended
        return is_stopped or self.result.output_ids[-1] in self.target.stop_tokens

    def _constrain(self, logits: Tensor, proposal: Proposal) -> Tensor:
        """Return the target's logits for a proposal, without the tokens that the request's grammar rules out."""
        return apply_masks(logits, self.guide.masks(proposal.tokens.tolist(), proposal.rows)) if self.guide else logits

    def _cut_at_end(self, tokens: list[int]) -> list[int]:
        tokens = _cut_after_stop(tokens, self.target.stop_tokens)
        return self.guide.accept(tokens) if self.guide else tokens

    @torch.no_grad()
    def round(self, shape: Shape) -> None:
        """Run one round: the draft proposes, the target verifies, and the emitted tokens are added to the result."""
        target = self.target
        result = self.result
        target.adapt(result.prompt_ids)
        clock = target.runtime.clock
        began = clock()
        proposal = self.drafting.propose(shape, self.sampler) if self.drafting and shape.depth else self.nothing
        verifying = clock()
        tokens = torch.cat([torch.full((1,), result.output_ids[-1], device=target.runtime.device), proposal.tokens])
        visible = None if proposal.parents is None else ancestry([-1, *proposal.rows], tokens.device)
        # Writing from the anchor's position is the rollback: rejected tokens lie past it, and are overwritten.
        anchor = len(result.prompt_ids) + len(result.output_ids) - 1
        features = target.forward(self.cache, tokens[None], [anchor], taps=self.taps, visible=visible)
        logits = target.logits(features.final[0])
        result.draft_seconds += verifying - began
        result.verify_seconds += clock() - verifying

        path, own = self.verifier(self._constrain(logits, proposal), proposal, self.sampler)
        proposed = proposal.tokens.tolist()
        emitted = self._cut_at_end([*(proposed[node] for node in path), own])
        rows = [0, *(node + 1 for node in path)][: len(emitted)]
        self.cache.keep(anchor, rows)
        if self.drafting:
            self.drafting.commit(emitted, features.taps[0, slice(len(rows)) if visible is None else rows])
        result.output_ids += emitted
        result.rounds.append(len(emitted))
        result.proposed.append(len(proposed))
        result.accepted.append(min(len(path), len(emitted)))
        result.corrected.append(len(emitted) > len(path) and rows[-1] in proposal.rows)
        result.seconds = clock() - self.began


def decode(
    target: Target,
    prompt: Sequence[int],
    max_new_tokens: int,
    sampler: Sampler,
    draft: Proposer | None = None,
    shape: Shape | None = None,
    verifier: Verifier = verify,
    warm: WarmStart | None = None,
) -> Decoded:
    """Decode one reply. With a draft and no `shape`, each round proposes a chain of the default depth."""
    shape = shape or (Shape(DEFAULT_DEPTH) if draft else PLAIN)
    decoding = Decoding(target, prompt, sampler, draft=draft, verifier=verifier, warm=warm)
    output = decoding.result.output_ids
    max_new_tokens = terms_of(prompt).limit(max_new_tokens)
    while len(output) < max_new_tokens and not decoding.has_ended:
        decoding.round(replace(shape, depth=min(shape.depth, max_new_tokens - len(output) - 1)))
    return decoding.result


def _cut_after_stop(tokens: list[int], stops: frozenset[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stops), tokens)
