"""Checks that speculation leaves the output the target's own, in our loop and in an engine alike.

An engine's rounding depends on its batch, so equal outputs cannot be the test. The target's logits are. The outputs
without speculation show how far this engine strays from them anyway, as it does on a quantised copy of the target.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from distill import Document, Finding, Prompt, Sampling, shared_length
from distill.findings import OUTPUT_CHANGED
from eval.likelihood import CONFIDENT, OPENING, Scorer, Scores, Values, score

NOT_NUMBERS = "logits_not_numbers"
ENGINE_ROUNDING = 0.5  # In logits, for any engine. It is raised where the plain server's own outputs show more noise.
_MOST_NOISE = 8.0
_SIGMAS = 4.5
# With very many tokens, rounding alone would reach the sigmas, so a mean must also shift by this much.
_LEAST_SHORTFALL_SHIFT = 0.03
_LEAST_RANK_SHIFT = 0.015
_LEAST_LENGTH_SHIFT = 0.2
_OTHER_MODEL = 0.15  # Of the way from the target's tokens to blind ones. Weights of 4 bits stay far below it.


class Pair(NamedTuple):
    prompt: Prompt
    plain: tuple[int, ...]
    speculative: tuple[int, ...]


@dataclass(frozen=True)
class Difference:
    """Describes where two greedy outputs first differ."""

    prompt: int
    position: int
    baseline_token: int
    token: int
    logit_gap: float


@dataclass(frozen=True)
class OutputCheck:
    differences: list[Difference]
    findings: list[Finding]


def check_outputs(
    scorer: Scorer, sampling: Sampling, pairs: Sequence[Pair], rounding: float, where: str
) -> OutputCheck:
    """Hold each output with speculation against the one without.

    `rounding` is the largest gap between two logits that the decoder may reverse. `where` names it in the findings.
    """

    def output_changed(evidence: str) -> Finding:
        return Finding(OUTPUT_CHANGED, f"Speculation changes the output in {where}: {evidence}.", blocks=True)

    if not all(0 <= token < scorer.ends.vocab_size for pair in pairs for token in pair.plain + pair.speculative):
        return OutputCheck([], [output_changed("a reply holds ids that are not in the target's vocabulary")])

    # An engine may list tokens behind a stop string, if one round emitted them with it.
    pairs = [Pair(prompt, *(scorer.ends.until_end(prompt, each) for each in outputs)) for prompt, *outputs in pairs]

    # A repeated prompt can have the same seed, and its output must not count twice.
    without = dict.fromkeys(Document(pair.prompt, pair.plain) for pair in pairs)
    with_draft = dict.fromkeys(Document(pair.prompt, pair.speculative) for pair in pairs)
    read = scorer.reply_states(without | with_draft)
    scores = {document: score(scorer.ends, states, document, sampling=sampling) for document, states in read}
    plain = [scores[document] for document in without]
    speculative = [scores[document] for document in with_draft]
    if not all(np.isfinite(each.shortfall).all() for each in (*plain, *speculative)):
        text = "The target's logits are not numbers on some test prompts. Check its weights and runtime.precision."
        return OutputCheck([], [Finding(NOT_NUMBERS, text, blocks=True)])

    findings = list(_other_model_findings(plain, pairs, where))
    differences = list(_locate_differences(scorer, pairs)) if sampling.greedy else []
    noise = 0.0 if findings else min(_MOST_NOISE, 3 * float(Scores.concatenate(plain).shortfall.max()))
    if beyond := [each.logit_gap for each in differences if each.logit_gap > max(rounding, noise)]:
        gaps = f"logits up to {max(beyond):.3g} apart, where rounding explains {max(rounding, noise):.2g}"
        share = f"{len(beyond)} of {len(pairs)} greedy replies"
        findings.append(output_changed(f"{share} turn off between tokens with {gaps}"))
    elif evidence := next(_distribution_evidence(plain, speculative), None):
        findings.append(output_changed(evidence))
    return OutputCheck(differences, findings)


def _distribution_evidence(plain: Sequence[Scores], speculative: Sequence[Scores]) -> Iterator[str]:
    """Yield evidence that the replies with speculation are not drawn as those without are."""
    without = Scores.concatenate(plain)
    with_draft = Scores.concatenate(speculative)
    shortfalls_differ = _means_differ(without.shortfall, with_draft.shortfall, _LEAST_SHORTFALL_SHIFT)
    if shortfalls_differ or _means_differ(without.rank, with_draft.rank, _LEAST_RANK_SHIFT):
        shift = float(with_draft.shortfall.mean() - without.shortfall.mean())
        likely = f"{abs(shift):.2f} nats {'less' if shift > 0 else 'more'} likely"
        yield f"by the target's logits, its tokens are {likely} than those of plain decoding"
    before, after = (np.array([len(each.rank) for each in side], np.float32) for side in (plain, speculative))
    if _means_differ(before, after, _LEAST_LENGTH_SHIFT * float(before.mean())):
        yield f"its replies have {after.mean():.0f} tokens on average, and those of plain decoding {before.mean():.0f}"
    if not any(each.is_nonsense for each in plain) and (count := sum(each.is_nonsense for each in speculative)):
        yield f"{count} of its replies are nonsense by the target's logits"


def _other_model_findings(plain: Sequence[Scores], pairs: Sequence[Pair], where: str) -> Iterator[Finding]:
    """Say if even the output without speculation is not the target's, so that its logits cannot judge the other."""
    parts = Scores.concatenate(plain), Scores.concatenate(each.first(OPENING) for each in plain)
    differs = any(pair.plain != pair.speculative for pair in pairs)
    if any(part.is_near_chance(_OTHER_MODEL) and (differs or part.exceeds(CONFIDENT)) for part in parts):
        fault = f"Even without a draft, {where} writes tokens that the target would not."
        yield Finding("other_model", f"{fault} Check that it serves target.model, and that it works.", blocks=True)


@torch.no_grad()
def _locate_differences(scorer: Scorer, pairs: Sequence[Pair]) -> Iterator[Difference]:
    target = scorer.ends
    for index, (prompt, plain, speculative) in enumerate(pairs):
        if plain != speculative:
            position = shared_length(plain, speculative)
            [(_, states)] = scorer.reply_states([Document(prompt, (*plain[:position], 0))])
            logits = target.logits(states[-1:])[0]
            # An engine may leave out the stop token with which it ended a reply.
            stop = max(target.stop_tokens or [0], key=lambda token: float(logits[token]))
            first, second = ((*output, stop)[position] for output in (plain, speculative))
            yield Difference(index, position, first, token=second, logit_gap=abs(float(logits[first] - logits[second])))


def _means_differ(first: Values, second: Values, least: float) -> bool:
    """Return whether two samples' means differ by more than `least`, and by more than chance explains."""
    error = math.sqrt(first.var() / len(first) + second.var() / len(second))
    return len(first) + len(second) >= 16 and abs(float(first.mean() - second.mean())) > max(least, _SIGMAS * error)
