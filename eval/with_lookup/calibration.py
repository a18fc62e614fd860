"""Calibrates the choice between a draft's token and prompt lookup's, along the target's replies to held-out prompts."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor

from distill import Document, Prompt, Sampling, UserError, image_key, log, strip_marks
from distill.drafters import open_draft
from distill.marks import read_prompt
from distill.run import RunFolder
from distill.run.origin import origin_of
from distill.targets import ReplyWriter
from eval.measure import Bench
from eval.replay import load_for_replay, unroll_along
from eval.with_lookup.chances import Options, fit, lookup_options
from eval.with_lookup.matches import Matches
from eval.with_lookup.pair import WithLookup
from eval.with_lookup.prices import Prices

_REPLIES = 16
_REPLY_TOKENS = 256


def find_weights(bench: Bench, name: str, depth: int, *, tested: Iterable[Prompt] = ()) -> dict[str, float]:
    """Return a saved draft's stored calibration, or else make one on its run's selection prompts, or else return {}.

    No prompt that is to be `tested` is used, since that would flatter the pair.
    """
    if stored := (origin_of(name) or {}).get("lookup_weights"):
        return dict(stored)
    excluded = set(tested)
    room = bench.target.pretrained.context_length - min(_REPLY_TOKENS, bench.max_new_tokens)
    prompts = [prompt for prompt in _read_selection_prompts(name) if prompt not in excluded and len(prompt) <= room]
    return calibrate(bench, name, prompts, depth=depth) if prompts else {}


def _read_selection_prompts(name: str) -> list[Prompt]:
    """Return the selection prompts of the run that holds this draft, except those with images, which it lacks."""
    folder = Path(open_draft(name)[0].name).expanduser().resolve()
    if folder.name == "best":
        run = folder.parent
    elif folder.parent.name == "checkpoints":
        run = folder.parent.parent
    else:
        return []
    try:
        kept = RunFolder(run).read("prompts.json")["kept"]["selection"]
        prompts = [read_prompt(each, "prompt") for each in kept]
    except (UserError, KeyError, TypeError):  # The file is missing, private or damaged.
        return []
    return [prompt for prompt in prompts if image_key(prompt) is None]


@torch.no_grad()
def calibrate(bench: Bench, name: str, prompts: Sequence[Prompt], depth: int) -> dict[str, float]:
    """Return a saved draft's weights for `WithLookup`. Pass prompts that it has not learnt, or it seems too sure."""
    target = bench.target
    prompts = prompts[:_REPLIES]
    log.info("Calibrating the draft for lookup, on %d held-out prompts.", len(prompts))
    pair = WithLookup(load_for_replay(name, target), Prices(0, 0, 0), {})
    length = min(_REPLY_TOKENS, bench.max_new_tokens)
    writer = ReplyWriter(target, bench.sampling, length, seed=bench.seed, taps=pair.feature_layers)
    examples: list[tuple[Options, int]] = []
    for document, stored in writer.write(prompts):
        if document.anchors and stored is not None:
            taps = stored[:, : -target.config.hidden_size].to(target.runtime.device, target.runtime.dtype)
            examples += _collect_examples(pair, document, taps, sampling=bench.sampling, depth=depth)
    return target.broadcast(fit(examples))


def _collect_examples(
    pair: WithLookup, document: Document, taps: Tensor, *, sampling: Sampling, depth: int
) -> Iterator[tuple[Options, int]]:
    """Yield each place's options and true token. A round goes on while the draft's or lookup's best token is right."""
    matches = Matches([*strip_marks(document.prompt), document.reply[0]])
    by_anchor = (logits for part in unroll_along(pair.draft, document, taps, depth=depth) for logits in part.logits)
    place = 0  # In the round.
    for token, from_here in zip(document.reply[1:], by_anchor, strict=True):
        candidates = matches.candidates()
        yield lookup_options(candidates), token
        if place == 0:
            logits = from_here
        goes_on = False
        if place < depth:
            options, _ = pair.options(logits[place, None], candidates, depth=place, sampling=sampling)
            yield options, token
            goes_on = token in (options.tokens[0], next(iter(candidates), None))
        place = place + 1 if goes_on else 0
        matches.settle([token])
