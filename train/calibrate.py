"""Calibrates the choice between a draft's token and prompt lookup's, by replaying rounds along the target's replies."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from distill import Batch, Document, Prompt, Sampling
from distill.drafters.loading import locate
from distill.drafters.lookup.chances import Options, fit, lookup_options
from distill.drafters.lookup.matches import Matches
from distill.drafters.lookup.pair import Costs, WithLookup
from distill.targets import ReplyWriter
from eval.measure import Bench

_REPLIES = 16
_REPLY_TOKENS = 256


@torch.no_grad()
def calibrate(bench: Bench, draft: str, prompts: Sequence[Prompt], depth: int) -> dict[str, float]:
    """Return a saved draft's weights for `WithLookup`. Pass prompts that it has not learnt, or it seems too sure."""
    target = bench.target
    family, pretrained = locate(draft)
    pair = WithLookup(family.load(pretrained, target), Costs(0, 0, 0), {})
    length = min(_REPLY_TOKENS, bench.max_new_tokens)
    writer = ReplyWriter(target, bench.sampling, length, bench.seed, taps=pair.feature_layers)
    examples: list[tuple[Options, int]] = []
    for document, stored in writer.write(prompts[:_REPLIES]):
        if document.anchors and stored is not None:
            taps = stored[:, : -target.config.hidden_size].to(target.runtime.device, target.runtime.dtype)
            with target.runtime.autocast(training=False):
                examples += _examples(pair, document, taps, bench.sampling, depth)
    return fit(examples)


def _examples(
    pair: WithLookup, document: Document, taps: Tensor, sampling: Sampling, depth: int
) -> Iterator[tuple[Options, int]]:
    """Yield each place's options and true token. A round goes on while the draft's or lookup's best token is right."""
    batch = Batch.pack([document], taps.device)
    text = (*document.tokens, document.reply[-1])
    states = pair.draft.unroll(batch, taps, depth).states
    chains, _ = batch.chain(depth)
    matches = Matches(text[: len(document.prompt) + 1])
    place = 0
    for index, position in enumerate(document.anchors):
        candidates = matches.candidates()
        token = text[position + 1]
        yield lookup_options(candidates), token
        if place == 0:
            logits = pair.draft.logits(states[index], batch.tokens[chains[index]])
        if place < depth:
            options, _ = pair.options(logits[place, None], candidates, place, sampling)
            yield options, token
        place = place + 1 if place < depth and token in (options.tokens[0], next(iter(candidates), None)) else 0
        matches.settle([token])
