"""Measures the share of a round that is spent outside the forward passes of the target and the draft."""

import argparse
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any
from unittest.mock import patch

from bench.common import run_benchmark, show
from conf.schema import Config
from distill.drafters.base import Drafter
from distill.drafters.loading import LOOKUP, load_draft
from distill.runtime.cache import KVCache
from eval.inputs import Inputs
from eval.prompts import read_test_data


def measure(config: Config, options: argparse.Namespace) -> None:
    inputs = Inputs(config)
    pretrained = inputs.pretrained
    prompts = read_test_data(inputs).splits.test[: options.prompts]
    bench = inputs.bench
    target = bench.target
    draft = load_draft(config.draft or LOOKUP, bench.target)
    clock = target.runtime.clock
    passes: list[tuple[float, float]] = []

    def timed(function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*arguments: Any, **keywords: Any) -> Any:
            began = clock()
            result = function(*arguments, **keywords)
            passes.append((began, clock() - began))
            return result

        return call

    depths = [0, *config.eval.depths]
    inside, whole, rounds = (defaultdict[int, float](float) for _ in range(3))
    with (
        patch.object(KVCache, "run", timed(KVCache.run)),
        patch.object(target, "logits", timed(target.logits)),
        patch.object(draft, "logits", timed(draft.logits)) if isinstance(draft, Drafter) else nullcontext(),
    ):
        for index, prompt in enumerate(c.prompt for c in [prompts[0], *prompts]):
            for depth in depths:
                passes.clear()
                run = bench.decoder(draft if depth else None, depth)(prompt, bench.max_new_tokens, 0)
                seconds = run.seconds - run.prefill_seconds
                first_round = clock() - seconds
                if index:  # The first is the warm-up.
                    inside[depth] += sum(time for began, time in passes if began + time / 2 > first_round)
                    whole[depth] += seconds
                    rounds[depth] += len(run.rounds)
    rows = [
        [depth or "plain", 1e3 * whole[depth] / rounds[depth], 100 * (1 - inside[depth] / whole[depth])]
        for depth in depths
    ]
    show(f"{pretrained.name} with {config.draft or LOOKUP}", ["Depth", "A round, ms", "Outside forwards, %"], rows)


if __name__ == "__main__":
    run_benchmark(measure, prompts=3)
