"""The only decode loop. Plain decoding is its case without a draft."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from distill.drafters.base import Proposal, Proposer, Shape
from distill.sampling import Sampler
from distill.target import Target
from eval.verify import verify

PLAIN = Shape(0)


@dataclass
class Decoded:
    prompt_ids: list[int]
    output_ids: list[int] = field(default_factory=list)
    rounds: list[int] = field(default_factory=list)  # Tokens emitted by each verification; the prefill's is in none.
    proposed: list[int] = field(default_factory=list)  # Tokens drafted for each.
    seconds: float = 0.0
    prefill_seconds: float = 0.0  # The target's and the draft's.
    draft_seconds: float = 0.0
    verify_seconds: float = 0.0  # The target's passes.


@torch.no_grad()
def decode(
    target: Target,
    prompt: Sequence[int],
    max_new_tokens: int,
    sampler: Sampler,
    draft: Proposer | None = None,
    shape: Shape = PLAIN,
) -> Decoded:
    clock, device = target.runtime.clock, target.runtime.device
    result, taps = Decoded(list(prompt)), draft.feature_layers if draft else ()
    output, nothing = result.output_ids, Proposal(torch.zeros(0, dtype=torch.long, device=device))
    cache = target.caches.lend(nothing)  # Returned with this call's last local, not with the result.

    began = clock()
    features = target.read(cache, torch.tensor([prompt], device=device), [0], taps)
    output += verify(target.logits(features.final[0, -1:]), nothing, sampler)
    state = draft.start([*prompt, *output], features.taps[0]) if draft else None
    result.prefill_seconds = clock() - began

    while len(output) < max_new_tokens and output[-1] not in target.stop_tokens:
        depth = min(shape.depth, max_new_tokens - len(output) - 1)
        drafting = clock()
        proposal = state.propose(replace(shape, depth=depth), sampler) if state and depth else nothing
        verifying = clock()
        tokens = torch.cat([torch.full((1,), output[-1], device=device), proposal.tokens])
        # Rollback is this position: what was rejected lies past it, and is overwritten.
        features = target.read(cache, tokens[None], [len(prompt) + len(output) - 1], taps)
        logits = target.logits(features.final[0])
        result.draft_seconds += verifying - drafting
        result.verify_seconds += clock() - verifying

        emitted = _until_stop(verify(logits, proposal, sampler), target.stop_tokens)
        if state:
            state.commit(emitted, features.taps[0, : len(emitted)])
        output += emitted
        result.rounds.append(len(emitted))
        result.proposed.append(len(proposal.tokens))
    result.seconds = clock() - began
    return result


def _until_stop(tokens: list[int], stops: frozenset[int]) -> list[int]:
    return next((tokens[: index + 1] for index, token in enumerate(tokens) if token in stops), tokens)
