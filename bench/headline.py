"""Times a distilled standalone draft against the sibling that it started from, and stock assisted generation."""

import argparse
import time
from dataclasses import replace
from typing import Any

import torch

from bench.common import run_benchmark, show
from conf.schema import Config
from distill import Prompt, strip_marks
from distill.drafters.loading import load_draft
from distill.errors import require
from distill.targets import Pretrained
from eval.decode import Decoded
from eval.inputs import Inputs
from eval.measure import Decoder
from eval.prompts import read_test_data
from eval.stats import accept_length, speedup


def assisted(model: Any, assistant: Any) -> Decoder:
    def run(prompt: Prompt, max_new_tokens: int, prefix: int) -> Decoded:
        tokens = torch.tensor([strip_marks(prompt)], device=model.device)
        began = time.perf_counter()
        settings = {"max_new_tokens": max_new_tokens, "do_sample": False, "assistant_model": assistant}
        output = model.generate(tokens, attention_mask=torch.ones_like(tokens), **settings)[0, len(prompt) :].tolist()
        return Decoded(list(prompt), output, seconds=time.perf_counter() - began)

    return run


def measure(config: Config, options: argparse.Namespace) -> None:
    sibling = getattr(config.drafter, "model", None)
    require(
        config.draft and sibling and config.sampling.greedy, "This needs draft=, drafter.model= and greedy decoding."
    )
    inputs = Inputs(config)
    pretrained = inputs.pretrained
    prompts = read_test_data(inputs).splits.test
    bench = inputs.bench
    target = bench.target
    runtime = bench.target.runtime
    distilled, untrained = (load_draft(str(name), target) for name in (config.draft, sibling))
    depth = max(config.eval.depths)
    fixed = replace(bench, min_confidence=0.0)
    decoders = {
        "plain": bench.decoder(),
        "distilled": bench.decoder(distilled, depth),
        "untrained sibling": bench.decoder(untrained, depth),
    }
    stock = (Pretrained(name).load(runtime.dtype, runtime.device) for name in (pretrained.name, str(sibling)))
    extras = {
        f"distilled, always {options.fixed_depth} tokens": fixed.decoder(distilled, options.fixed_depth),
        "stock assisted": assisted(*stock),
    }
    few = options.stock_prompts  # The extras take as long as all the others together.
    runs = bench.time(decoders | extras, prompts[:few], "With stock")
    for name, more in bench.time(decoders, prompts[few:], "Without").items() if prompts[few:] else ():
        runs[name] += more

    rows = []
    for name, own in runs.items():
        plain = runs["plain"][: len(own)]
        ours = runs["distilled"][: len(own)]
        same = sum(a.output_ids == b.output_ids for a, b in zip(own, plain, strict=True))
        length = accept_length(own) if own[0].rounds else "-"
        rows.append([name, len(own), same, length, speedup(plain, own), speedup(own, ours)])
    columns = ["Path", "Prompts", "Same text", "Accept length", "Over plain", "Distilled over this"]
    title = f"{pretrained.name}, depth {depth}, min_confidence {bench.min_confidence}, {runtime.describe()}"
    show(title, columns, rows)


if __name__ == "__main__":
    run_benchmark(measure, fixed_depth=5, stock_prompts=4)
