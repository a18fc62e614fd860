"""What the decoded text shows: whether it is the target's own, and which tokens the draft supplied."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

from distill.batch import shared_length
from distill.target import Target
from distill.text import pieces
from eval.decode import Decoded

_EXAMPLES, _PROMPT_TOKENS = 4, 120


def losslessness(target: Target, baseline: Sequence[Decoded], runs: Sequence[Decoded]) -> dict[str, Any]:
    """Where greedy outputs part, a small gap between the two tokens' logits means rounding, and a large one a fault."""
    differences: list[dict[str, Any]] = []
    for index, (plain, run) in enumerate(zip(baseline, runs, strict=True)):
        if plain.output_ids != run.output_ids:
            position = shared_length(plain.output_ids, run.output_ids)
            context = torch.tensor([run.prompt_ids + run.output_ids[:position]], device=target.runtime.device)
            logits = target.logits(target.read(target.caches.lend(context), context, [0]).final[0, -1:])[0]
            tokens = {"baseline_token": plain.output_ids[position], "token": run.output_ids[position]}
            gap = abs(float(logits[tokens["baseline_token"]] - logits[tokens["token"]]))
            differences.append({"prompt": index, "position": position, **tokens, "logit_gap": gap})
    return {"compared": len(runs), "identical": len(runs) - len(differences), "differences": differences}


def examples(tokenizer: Any, runs: Sequence[Decoded]) -> list[dict[str, Any]]:
    """Replies spread evenly over the prompts, not the best ones."""
    return [_example(tokenizer, run) for run in runs[:: max(1, len(runs) // _EXAMPLES)][:_EXAMPLES]]


def _example(tokenizer: Any, run: Decoded) -> dict[str, Any]:
    kinds = ["own"]
    for emitted, accepted, corrected in zip(run.rounds, run.accepted, run.corrected, strict=True):
        kinds += ["accepted"] * accepted + ["corrected" if corrected else "own"] * (emitted - accepted)
    spans = [(kind, len(list(group))) for kind, group in itertools.groupby(kinds)]
    texts = pieces(tokenizer, run.output_ids, list(itertools.accumulate(size for _, size in spans)))
    return {
        "category": run.category,
        "prompt": "... " * (len(run.prompt_ids) > _PROMPT_TOKENS) + tokenizer.decode(run.prompt_ids[-_PROMPT_TOKENS:]),
        "reply": [{"kind": kind, "text": text} for (kind, _), text in zip(spans, texts, strict=True)],
    }
