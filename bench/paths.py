"""Times plain decoding and a round on the general path, beside the fast path and stock `generate`."""

import argparse
import functools
from collections.abc import Callable

import torch

from bench.common import interleave, run_benchmark, show
from conf.schema import Config
from distill import Document, Sampler, Sampling
from distill.drafters import Shape
from distill.targets import Target
from eval.decode import Decoding, decode
from eval.inputs import Inputs
from eval.typical import build_untrained


def measure(config: Config, options: argparse.Namespace) -> None:
    fast = Inputs(config).target
    sampler = Sampler(Sampling())
    targets = {"fast": fast, "general": Target(fast.pretrained, fast.runtime, general=True)}
    stock = fast.pretrained.load(fast.runtime.dtype, fast.runtime.device)
    prompt = tuple(3 + n % 60 for n in range(options.context))
    ids = torch.tensor([prompt], device=fast.runtime.device)
    length = options.tokens
    depth = max(config.eval.depths)
    stock.generation_config.eos_token_id = None
    calls: dict[str, Callable[[], object]] = {
        "stock": lambda: stock.generate(ids, attention_mask=ids > 0, max_new_tokens=length, do_sample=False)
    }
    for name, target in targets.items():
        target.stop_tokens = frozenset()
        draft = build_untrained(config.drafter, target, Document(prompt, prompt)).prepare_for_inference()
        calls[name] = functools.partial(decode, target, prompt, length, sampler)
        calls[f"{name} step"] = functools.partial(Decoding(target, prompt, sampler).round, Shape(0))
        calls[f"{name} round"] = functools.partial(Decoding(target, prompt, sampler, draft=draft).round, Shape(depth))
    seconds = interleave(calls, options.repeats, fast.runtime.clock)
    rows: list[list[object]] = [["stock generate", seconds["stock"], 1.0, "", "", ""]]
    for name in targets:
        step, whole = (1e3 * seconds[f"{name} {part}"] for part in ("step", "round"))
        rows.append([name, seconds[name], seconds[name] / seconds["stock"], step, whole, whole / step])
    columns = ["Path", f"{length} tokens, s", "Of stock's time", "Plain step, ms", "Round, ms", "Round in steps"]
    show(f"{fast.pretrained.name}, {options.context} tokens of context, depth {depth}", columns, rows)


if __name__ == "__main__":
    run_benchmark(measure, context=128, tokens=48, repeats=15)
